import tomllib
from pathlib import Path

import pytest

from fedtier.common.config.loading import load_settings
from fedtier.common.config.presets import PRESETS
from fedtier.common.errors import InputError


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
        ("default", {"first sample", "fine-tune", "best prefix", "momentum"}),
    ],
)
def test_a_preset_switches_on_its_methods_and_leaves_the_topology(preset, rules):
    settings = load_settings(None, {"preset": preset}, demo=False)
    used = {
        "l1": settings.client.l1 > 0,
        "first sample": settings.client.sample > 0,
        "fine-tune": settings.edge.steps > 0,
        "k lowest": settings.server.keep not in ("all", "harmless"),
        "best prefix": settings.server.keep == "harmless",
        "momentum": settings.server.momentum > 0,
        "by examples": settings.server.weighting == "examples",
    }
    assert {rule for rule, on in used.items() if on} == rules
    assert not [key for key in PRESETS[preset] if key.startswith("topology.")]


@pytest.mark.parametrize("word", ["nan", "inf", "true", "2024", "1e3", "0x10", "1.50", "2024-01-31", "08:00:00"])
def test_a_bare_word_is_text_for_a_setting_that_takes_text(word):
    assert load_settings(None, [f"data.label={word}", f"data.device='{word}'"]).data.label == word


def test_a_setting_that_takes_text_or_numbers_gets_each():
    given = ["attack.kind=nan", "attack.fraction=0.5", "server.keep=3", "data.public=2024", "data.test=2024-01-31"]
    settings = load_settings(None, [*given, "data.balance=false"], check_paths=False)
    assert (settings.attack.kind, settings.server.keep, settings.data.public) == ("nan", 3, 2024)
    assert Path(settings.data.test).name == "2024-01-31" and settings.data.balance is False


@pytest.mark.parametrize("part", ["a", '"a.#"', " 'a' ", '""'])
@pytest.mark.parametrize("form", ["{} = 1", "[{}]", "x = {{ {} = 1 }}", "x = ['''\"''', \"'\", {{ {} = 1 }}]"])
def test_a_key_of_thousands_of_parts_is_refused_before_it_is_parsed(tmp_path, monkeypatch, part, form):
    text = form.format(".".join([part] * 30_000))
    (file := tmp_path / "deep.toml").write_text(text)
    monkeypatch.setattr(tomllib, "loads", lambda text: pytest.fail("parsed") if len(text) > 100 else {"value": 1})
    with pytest.raises(InputError, match="more than 8 parts"):
        load_settings(file)
    for assignment in (text, f"seed=1\n{text}"):
        with pytest.raises(InputError) as refusal:
            load_settings(None, [assignment])
        assert len(str(refusal.value)) < 400


def test_dots_in_texts_and_comments_are_no_key(tmp_path):
    name = "1.2.840.113619.2.55.3.604688119.971.12"
    (file := tmp_path / "c.toml").write_text(f'# {name}\ndata.label = \'{name}\'\ndata.site = """\n{name}"""')
    data = load_settings(file, [f"data.device={name}"]).data
    assert data.label == data.site == data.device == name


@pytest.mark.parametrize("text", ["".join(f"k{i} = 1\n" for i in range(9000)), "seed = " + "1" * 9000], ids=len)
def test_a_long_config_of_nonsense_gets_a_short_message(tmp_path, text):
    (file := tmp_path / "c.toml").write_text(text)
    with pytest.raises(InputError) as refusal:
        load_settings(file)
    assert len(refusal.value.problems) <= 21


def test_default_sends_more_entries_under_adamw_unless_told_otherwise():
    sgd, adamw, told = (
        load_settings(None, given)
        for given in ({}, {"client.optimizer": "adamw"}, {"client.optimizer": "adamw", "client.density": 0.01})
    )
    assert [settings.client.density for settings in (sgd, adamw, told)] == [0.025, 0.5, 0.01]
    assert (adamw.server.density, adamw.server.bits) == (1.0, 4)


def test_a_name_that_only_looks_like_a_home_folder_is_a_file(tmp_path):
    (tmp_path / "~ward.csv").touch()
    (tmp_path / "run.toml").write_text('data.source = "~ward.csv"')
    assert load_settings(tmp_path / "run.toml").data.source == str(tmp_path / "~ward.csv")


def test_a_path_that_cannot_be_looked_up_is_listed_with_the_other_problems():
    with pytest.raises(InputError) as raised:
        load_settings(None, {"data.source": "x" * 300, "server.rounds": 0})
    rounds, source = raised.value.problems
    assert "server.rounds" in rounds and "data.source: cannot read" in source


def test_a_copy_with_values_keeps_the_rest_and_counts_them_as_set():
    settings = load_settings(None, {"client.batch": 7})
    changed = settings.with_values({"seed": 3, "client.lr": 0.5, "client.steps": 2})
    assert changed.flattened() == settings.flattened() | {"seed": 3, "client.lr": 0.5, "client.steps": 2}
    assert "lr" in changed.client.model_fields_set and "lr" not in settings.client.model_fields_set


def test_a_step_that_the_user_asks_for_is_not_dropped_for_want_of_public_rows():
    with pytest.raises(InputError, match=r"edge\.steps need public rows"):
        load_settings(None, {"data.public": 0, "edge.steps": PRESETS["default"]["edge.steps"]})
