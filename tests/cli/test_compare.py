import json
import os
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

import fedtier
from fedtier.common.config.presets import PRESETS
from fedtier.common.training import baselines as references
from fedtier.simulation.compare import baselines as alone
from fedtier.simulation.compare import comparing as compare
from fedtier.simulation.compare import pooled
from tests.ward import configure, succeed, write

SMALL = {"data.source": "rows.csv", "data.device": "bed", "data.public": 24, "model.hidden": [8], "server.rounds": 2}


@pytest.fixture(autouse=True)
def trial(cli, monkeypatch):
    """Three beds agree that the label is the sign of `a`. The small bed `odd` has it the other way round."""
    monkeypatch.setattr(references, "LEAST_STEPS_WITH_DECAY", 60)
    a, beds = np.random.default_rng(0).normal(size=560), np.repeat(["p", "q", "r", "odd"], [160, 160, 160, 80])
    label = np.where((a > 0) ^ (beds == "odd"), "yes", "no")
    write("rows.csv", {"a": a, "bed": beds, "label": label})
    write("amounts.csv", {"a": a, "bed": beds, "label": 100 * a})
    configure("trial.toml", SMALL)


def compared(cli, *arguments, out="out"):
    result = succeed(cli, "compare", "trial.toml", "--out", out, *arguments)
    return result.stdout, {(s["name"], s["seed"]): s for s in json.loads(Path(out, "comparison.json").read_text())}


def test_every_entry_runs_as_simulate_would_and_the_odd_site_is_named(cli):
    text, found = compared(cli, "--seeds", 1, "--set", "seed=4")
    assert {*found} == {
        (name, 4) for name in (*PRESETS, "fedavgm", "no-public", "pooled", "trees", "public-only", "local-only")
    }
    succeed(cli, "simulate", "trial.toml", "--set", "seed=4", "--set", "preset=greedy", "--out", "run")
    single = json.loads(Path("run/summary.json").read_text())
    assert all(found["greedy", 4][key] == single[key] for key in ("metrics", "bytes", "rounds", "parameters"))
    assert found["public-only", 4]["metrics"] == single["public_only"]

    ours, local = found["default", 4], found["local-only", 4]
    assert sum(site["test_rows"] for site in ours["sites"].values()) == 112
    right = sum(site["test_rows"] * site["metrics"]["accuracy"] for site in ours["sites"].values())
    assert right / 112 == pytest.approx(ours["metrics"]["accuracy"])
    assert local["sites"]["odd"]["metrics"]["accuracy"] > 0.8 > 0.3 > ours["sites"]["odd"]["metrics"]["accuracy"]
    assert found["fedavg", 4]["sites"]["odd"]["kept"] == 1 > found["greedy", 4]["sites"]["odd"]["kept"]
    assert local["metrics"]["accuracy"] == pytest.approx(np.mean([m["accuracy"] for m in local["devices"].values()]))
    assert "Site 'odd' does worse under default than alone" in text
    assert "Site &#39;odd&#39; does worse" in Path("out/comparison.html").read_text()


def test_each_reference_trains_on_its_own_rows_and_never_on_test_rows(cli, monkeypatch):
    sizes = {}
    monkeypatch.setattr(
        alone, "trained_alone", lambda m, rows, _, name, *more: sizes.update({name: len(rows)}) or m.initial
    )
    monkeypatch.setattr(pooled, "trained_alone", alone.trained_alone)
    compared(cli, "--seeds", 1, "--only", "pooled,public-only", "--only", "local-only")
    assert (sizes.pop("pooled"), sizes.pop("public-only"), sum(sizes.values())) == (448, 24, 424)


def test_an_interrupted_comparison_goes_on_without_training_anything_twice(cli, monkeypatch):
    arguments, trained, reference = ("--only", "fedavg,pooled"), [], compare.reference
    whole = compared(cli, *arguments, "--seeds", 2, out="whole")[1]

    def stopping_once(name, simulation):
        trained.append(simulation.plan.settings.seed)
        if len(trained) == 2:
            raise KeyboardInterrupt
        return reference(name, simulation)

    monkeypatch.setattr(compare, "reference", stopping_once)
    assert cli("compare", "trial.toml", "--out", "out", *arguments, "--seeds", 2).returncode == 130
    history = Path("out/fedavg/seed-1/history.jsonl").read_bytes()
    resumed = compared(cli, *arguments, "--seeds", 2)[1]
    assert trained == [0, 1, 1] and Path("out/fedavg/seed-1/history.jsonl").read_bytes() == history
    assert {key: s["metrics"] for key, s in resumed.items()} == {key: s["metrics"] for key, s in whole.items()}
    assert whole["pooled", 0]["metrics"] != whole["pooled", 1]["metrics"]
    assert compared(cli, *arguments, "--seeds", 1, "--set", "server.rounds=3")[1]["fedavg", 0]["rounds"] == 3


def test_a_folder_of_other_settings_or_data_or_files_is_refused(cli):
    compared(cli, "--seeds", 1, "--only", "fedavg")
    before = Path("out/comparison.json").read_bytes()

    def refusal(*arguments, out="out"):
        result = cli("compare", "trial.toml", "--only", "pooled", "--out", out, *arguments)
        assert result.returncode == 2
        return result.stderr

    assert "client.lr was 0.05 and is 0.1" in refusal("--set", "client.lr=0.1")
    assert "seed was 0 and is 7" in refusal("--set", "seed=7")
    assert "no comparison to resume" in refusal(out="out/fedavg/seed-0")
    assert "can be written" in refusal(out="rows.csv") and "too long" in refusal(out="x" * 300)
    Path("rows.csv").write_text(Path("rows.csv").read_text().replace(",p,", ",q,", 30))
    assert "devices' rows differ" in refusal()
    assert Path("out/comparison.json").read_bytes() == before


def test_without_public_rows_what_needs_them_is_left_out_and_what_they_would_buy_is_shown(cli):
    none = ("--set", "data.public=0", "--set", "data.test=0")
    text, found = compared(cli, "--seeds", 1, *none, "--only", "greedy,default,some-public,public-only")
    assert [name for name, _ in found] == ["default", "some-public"]
    assert "for want of public rows: greedy, public-only" in text and "some-public has balanced accuracy" in text
    other = compared(cli, "--seeds", 1, "--only", "no-public", out="other")[1]
    assert other["no-public", 0]["metrics"] == found["default", 0]["metrics"]
    assert "Raise data.public" in cli("compare", "trial.toml", *none, "--only", "greedy").stderr


def test_amounts_are_compared_by_their_error_even_if_an_attack_wrecks_the_model(cli):
    configure("trial.toml", SMALL | {"model.hidden": [64, 64]})
    attack = ("attack.kind=sign", "attack.fraction=0.5", "attack.scale=1e6", "data.source=amounts.csv")
    text, found = compared(cli, "--seeds", 2, "--only", "fedavg,public-only", *(f"--set={item}" for item in attack))
    assert found["public-only", 0]["metrics"]["r2"] > 0.9
    assert "Federation does not beat the public rows alone: fedavg has RMSE" in text and "honest rows" in text


def test_a_large_fleet_trains_alone_on_a_stated_sample(cli, monkeypatch):
    monkeypatch.setattr(alone, "trained_alone", lambda model, *_: model.initial)
    write("rows.csv", {"a": range(2000), "bed": np.arange(2000) // 20, "label": ["no", "yes"] * 1000})
    text, found = compared(cli, "--seeds", 1, "--only", "local-only", "--set", "data.split=last")
    assert (len(found["local-only", 0]["devices"]), len(found["local-only", 0]["sites"])) == (20, 50)
    assert "20 of the 100 devices" in text and "50 of the 100 sites" in text


def test_bad_arguments_are_named_together(cli):
    result = cli("compare", "trial.toml", "--seeds", 0, "--only", "fedavg,best")
    assert result.returncode == 2 and "--seeds 0" in result.stderr and "no entry 'best'" in result.stderr


@pytest.mark.parametrize("given", ["0", "1;3", "nan", "1,,3", "-1", "1e9"])
def test_a_bad_epsilon_is_refused_with_an_example(cli, given):
    result = cli("compare", "trial.toml", f"--epsilons={given}")
    assert result.returncode == 2 and "such as 1,3,8" in result.stderr


def test_a_threshold_for_alarms_does_not_count_against_the_federated_entries(cli):
    text, found = compared(cli, "--seeds", 1, "--only", "fedavg", "--set", "data.alarms=0.01")
    last = json.loads(Path("out/fedavg/seed-0/history.jsonl").read_text().splitlines()[-1])["metrics"]
    under = json.loads(Path("out/fedavg/seed-0/summary.json").read_text())["metrics"]
    assert found["fedavg", 0]["metrics"]["accuracy"] == last["accuracy"] != under["accuracy"]
    assert "without the threshold" in text


def test_a_warning_about_the_data_is_on_the_page(cli):
    with Path("rows.csv").open("a") as rows:
        rows.write("0.5,p,\n")
    compared(cli, "--seeds", 1, "--only", "public-only")
    assert "skipped 1 rows without a label" in Path("out/comparison.html").read_text()


def test_the_terminal_gives_a_warning_once_and_a_later_runs_page_still_has_it(cli):
    with Path("rows.csv").open("a") as rows:
        rows.write("0.5,p,\n")
    said = cli("compare", "trial.toml", "--out", "out", "--seeds", 2, "--only", "fedavg").stderr
    assert said.count("skipped 1 rows without a label") == 1
    fedtier.simulate(config="trial.toml", out="later", progress=False)
    assert "skipped 1 rows without a label" in Path("later/report.html").read_text()


def test_a_config_whose_name_is_not_utf8_gets_its_page(cli):
    config = Path("trial.toml").rename(os.fsdecode(b"caf\xe9.toml"))
    succeed(cli, "compare", config, "--out", "out", "--seeds", 1, "--only", "public-only")
    assert "<h1>caf?</h1>" in Path("out/comparison.html").read_text()


def test_a_site_is_not_judged_by_a_device_of_its_name(cli):
    """Site 1 has the good beds 2 and 3. Bed 1, whose labels are the wrong way round, is in site 2."""
    a, beds = np.random.default_rng(0).normal(size=560), np.repeat([2, 3, 4, 1], [160, 160, 160, 80])
    columns = {"a": a, "bed": beds, "label": np.where((a > 0) ^ (beds == 1), "yes", "no")}
    write("rows.csv", columns | {"wing": np.where(np.isin(beds, (2, 3)), 1, 2)})
    found = compared(cli, "--seeds", 1, "--only", "default", "--set", "data.site=wing")[1]
    lines = map(json.loads, Path("out/default/seed-0/history.jsonl").read_text().splitlines())
    verdicts = [verdict for line in lines for verdict in line["verdicts"]]
    for site, score in found["default", 0]["sites"].items():
        below = [v["verdict"] == "kept" for v in verdicts if v.get("edge") == site]
        own = [v["verdict"] == "kept" for v in verdicts if v["node"] == site and "edge" not in v]
        assert score["kept"] == min(np.mean(below), np.mean(own))
    assert found["default", 0]["sites"]["2"]["kept"] < 1


def test_a_damaged_history_costs_a_comparison_only_points_of_its_chart(cli):
    arguments, file = ("--seeds", 2, "--only", "fedavg"), Path("out/fedavg/seed-1/history.jsonl")
    before = compared(cli, *arguments)[1]
    file.write_bytes(file.read_bytes()[:-40])
    assert "history.jsonl is damaged" in succeed(cli, "compare", "trial.toml", "--out", "out", *arguments).stderr
    assert compared(cli, *arguments)[1] == before


def test_each_epsilon_is_a_private_run_of_the_config(cli):
    arguments = ("--seeds", 1, "--only", "default", "--epsilons", "8,0.5", "--set", "privacy.trust=parent")
    text, found = compared(cli, *arguments)
    assert {name: summary["epsilon"] for (name, _), summary in found.items()} == {
        "default": None, "epsilon-0.5": 0.5, "epsilon-8": 8, "public-only": None,
    }  # fmt: skip
    spent = found["epsilon-8", 0]["privacy"]
    assert 7.9 < spent["epsilon"] <= 8.001 and spent["trust"] == "parent" and "privacy" not in found["default", 0]
    assert f"epsilon-8: {spent['sentence']}" in text and "At ε = 0.5, epsilon-0.5 has" in text
    assert "against ε" in Path("out/comparison.html").read_text()
    assert compared(cli, *arguments)[1] == found  # no noise is drawn again


def test_a_private_config_says_which_entries_are_private(cli):
    private = ("--set", "privacy.epsilon=2", "--set", "privacy.unit=device")
    text, found = compared(cli, "--seeds", 1, "--only", "fedavg,config", *private)
    assert ["privacy" in summary for summary in found.values()] == [False, True]
    assert "config: All the rows of any one device" in text and "No other entry is private" in text


def test_a_model_that_cannot_train_privately_is_refused_before_anything_trains(tmp_path):
    model = nn.Sequential(nn.Linear(2, 4), nn.BatchNorm1d(4), nn.Linear(4, 2))
    rows = TensorDataset(torch.randn(200, 2), torch.arange(200) % 2)
    with pytest.raises(fedtier.InputError, match="BatchNorm"):
        fedtier.compare(model, rows, rows, seeds=1, only=["default"], epsilons=[1], out=tmp_path / "out")
    assert not (tmp_path / "out").exists()
