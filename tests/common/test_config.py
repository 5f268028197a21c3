import pytest

from fedtier.common.config import load_settings
from fedtier.common.presets import PRESETS


def test_set_beats_the_file_which_beats_the_preset(tmp_path):
    file = tmp_path / "run.toml"
    file.write_text('preset = "published"\n[server]\nkeep = 7\nrounds = 3\n')
    settings = load_settings(file, ["server.rounds=4", "model.source=cnn", "model.hidden=[5, 6]"])
    assert (settings.server.rounds, settings.server.keep) == (4, 7)
    assert (settings.model.source, settings.model.hidden) == ("cnn", [5, 6])
    assert settings.client.l1 == PRESETS["published"]["client.l1"]


def test_epochs_given_later_displace_steps(tmp_path):
    file = tmp_path / "run.toml"
    file.write_text("[client]\nsteps = 5\n")
    client = load_settings(file, ["client.epochs=2"]).client
    assert (client.steps, client.epochs) == (None, 2)


@pytest.mark.parametrize(
    ("preset", "rules"),
    [
        ("fedavg", {"by examples"}),
        ("sparse", {"l1", "by examples"}),
        ("hierarchical", {"fine-tune"}),
        ("greedy", {"first sample", "k lowest"}),
        ("published", {"l1", "first sample", "fine-tune", "k lowest"}),
        ("default", {"l1", "first sample", "fine-tune", "best prefix", "momentum"}),
    ],
)
def test_a_preset_switches_on_its_methods_and_leaves_the_topology(preset, rules):
    settings = load_settings(None, {"preset": preset}, demo=False)
    used = {
        "l1": settings.client.l1 > 0,
        "first sample": settings.client.sample > 0,
        "fine-tune": settings.edge.steps > 0,
        "k lowest": settings.server.keep not in ("all", "auto"),
        "best prefix": settings.server.keep == "auto",
        "momentum": settings.server.momentum > 0,
        "by examples": settings.server.weighting == "examples",
    }
    assert {rule for rule, on in used.items() if on} == rules
    assert not [key for key in PRESETS[preset] if key.startswith("topology.")]
