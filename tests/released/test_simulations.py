import json
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import fedtier
from fedtier.common.config.loading import load_settings
from fedtier.common.config.released import resuming
from fedtier.data.splits.cutting import public_rows
from tests.released.checks import (
    assert_predicts_as_released,
    assert_same_weights,
    assert_went_on,
    history,
    succeed,
    weights,
)


def resume(cli, name, rounds, out=None):
    out = out or f"interrupted-{name}"
    succeed(cli, "simulate", f"{name}.toml", "--set", f"server.rounds={rounds}", "--out", out, "--live", "off")
    return json.loads(Path(out, "summary.json").read_text())


def test_a_finished_run_predicts_and_scores_as_it_did(cli):
    assert_predicts_as_released(cli, "finished", "finished.csv")
    assert json.loads(succeed(cli, "evaluate", "finished", "rows.csv"))["accuracy"] > 0.7


@pytest.mark.parametrize(
    ("run", "state", "code"),
    [("finished", "finished", 0), ("interrupted-table", "stopped", 1), ("interrupted-own", "stopped", 1)],
)
def test_status_and_report_read_a_run(cli, run, state, code):
    done = cli("status", run, "--json")
    health = json.loads(done.stdout)
    assert (done.returncode, health["state"], health["warnings"]) == (code, state, [])
    assert health["round"] == len(history(run))
    Path(run, "report.html").unlink(missing_ok=True)
    page = Path(succeed(cli, "report", run).strip()).read_text()
    assert json.loads(Path(run, "run.json").read_text())["id"] in page and "2 edges, 4 devices" in page


def test_a_finished_run_is_not_trained_again_and_can_be_extended(cli):
    before, model = history("finished"), weights("finished")
    assert resume(cli, "table", 5, "finished")["metrics"] == before[-1]["metrics"]
    assert history("finished") == before
    assert_same_weights(weights("finished"), model)
    assert_predicts_as_released(cli, "finished", "finished.csv")
    assert resume(cli, "table", 6, "finished")["rounds"] == 6 and history("finished")[:5] == before


def test_a_new_run_starts_from_a_finished_one(cli):
    result = fedtier.simulate(config="table.toml", settings={"model.start": "finished", "server.rounds": 1}, out="new")
    start, first = weights("finished"), load_file("expected/table-first.safetensors")
    for key, value in result.state_dict().items():
        assert value.ndim == 1 or torch.dist(value, start[key]) < torch.dist(value, first[key])


@pytest.mark.parametrize("name", ["table", "own"])
def test_an_interrupted_run_goes_on_from_its_round_and_weights(cli, name):
    before = history(f"interrupted-{name}")
    assert resume(cli, name, len(before) + 1)["rounds"] == len(before) + 1
    assert_went_on(f"interrupted-{name}", before, name)
    assert len(succeed(cli, "predict", f"interrupted-{name}", "new.csv").splitlines()) == 21


def test_an_own_model_keeps_its_frozen_layer_its_constant_and_its_statistics():
    before, reached = history("interrupted-own"), load_file("expected/own-reached.safetensors")
    result = fedtier.simulate(config="own.toml", settings={"server.rounds": len(before) + 1}, out="interrupted-own")
    assert_went_on(result.out, before, "own")
    found = result.state_dict()
    assert found.keys() == reached.keys()
    assert torch.equal(found["frozen.weight"], reached["frozen.weight"])
    assert torch.equal(found["frozen.bias"], reached["frozen.bias"])
    assert_same_weights(found["position"], torch.sin(torch.arange(12.0)))
    for key, fresh in (("norm.running_mean", 0), ("norm.running_var", 1)):
        assert torch.dist(found[key], reached[key]) < (reached[key] - fresh).norm() / 2


def test_the_verdicts_that_the_release_added_together_are_counted_apart(cli):
    nodes = resume(cli, "table", len(history("interrupted-table")) + 1)["nodes"]
    verdicts = [verdict for line in history("interrupted-table") for verdict in line["verdicts"]]
    expected = Counter(verdict["node"] if "edge" in verdict else f"edge {verdict['node']}" for verdict in verdicts)
    assert {name: sum(node["verdicts"].values()) for name, node in nodes.items()} == expected
    assert len(expected) == 6


def test_a_run_whose_history_was_cut_goes_on_and_keeps_its_counts(cli):
    before, file = history("interrupted-table"), Path("interrupted-table/history.jsonl")
    file.write_bytes(file.read_bytes()[:-40])
    done = cli("simulate", "table.toml", "--set", f"server.rounds={len(before) + 1}", "--out", "interrupted-table")
    assert done.returncode == 0 and "history.jsonl is damaged" in done.stderr
    summary, lines = json.loads(Path("interrupted-table/summary.json").read_text()), history("interrupted-table")
    counted = sum(sum(node["verdicts"].values()) for node in summary["nodes"].values())
    assert lines[:-1] == before[:-1]
    assert counted == sum(len(line["verdicts"]) for line in [*before, lines[-1]])


@pytest.mark.parametrize("emptied", [True, False])
def test_damage_to_a_checkpoint_of_the_release_is_named_and_its_model_stays(cli, emptied):
    file, model = Path("finished/checkpoint.sqlite"), Path("finished/model.safetensors").read_bytes()
    file.write_bytes(b"" if emptied else file.read_bytes().replace(b'{"rounds":5', b'{"rounds":4'))
    done = cli("simulate", "table.toml", "--out", "finished")
    assert done.returncode == 2 and "checkpoint.sqlite is damaged" in done.stderr
    assert Path("finished/model.safetensors").read_bytes() == model


def test_a_run_that_was_started_without_out_is_found_by_the_same_command(cli):
    before, run = history("interrupted-table"), Path("runs/table-default-0123abcd")
    run.parent.mkdir()
    Path("interrupted-table").rename(run)
    succeed(cli, "simulate", "table.toml", "--set", f"server.rounds={len(before) + 1}")
    assert_went_on(run, before, "table")
    assert list(run.parent.iterdir()) == [run]


def test_a_released_run_keeps_its_preset_and_a_new_one_has_todays(cli):
    given = load_settings(Path("table.toml"))
    old, new = (resuming(given, Path(run)) for run in ("interrupted-table", "absent"))
    assert (old.client.whiten, old.client.mix, old.server.keep, old.server.shrink) == (False, 0.1, "auto", False)
    assert (new.client.whiten, new.server.keep) == (True, "harmless")
    assert (old.client.l1, new.client.l1) == (1e-5, 0)
    assert resuming(load_settings(Path("table.toml"), {"client.whiten": True}), Path("interrupted-table")).client.whiten


@pytest.mark.parametrize(("key", "value"), [("client.mix", "0.x"), ("server.keep", "auta")])
def test_a_damaged_setting_of_a_released_run_is_not_taken_over(cli, key, value):
    file = Path("interrupted-table/run.json")
    made = json.loads(file.read_text())
    made["settings"][key] = value
    file.write_text(json.dumps(made))
    done = cli("simulate", "table.toml", "--out", "interrupted-table")
    assert done.returncode == 2 and f"{key} was {value!r}" in done.stderr


def test_a_small_dataset_from_python_keeps_the_tenth_of_its_rows_that_was_public(cli):
    given = load_settings(None, demo=False)
    old = resuming(given, Path("interrupted-table"))
    assert [len(public_rows(np.arange(120) % 2, settings)) for settings in (old, given)] == [12, 20]
