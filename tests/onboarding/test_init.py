import tomllib
from pathlib import Path

import numpy as np
import pytest

from tests.ward import succeed, write

SHARED = Path(__file__).parents[3] / "shared" / "data"


def table(rows=600, devices=3):
    rng = np.random.default_rng(0)
    y = rng.integers(0, 2, rows)
    device = np.arange(rows) * devices // rows
    return {
        "unit": device,
        "a": rng.normal(2 * y + device, 1).round(4),
        "b": rng.normal(3 * device, 1).round(4),
        "y": y,
    }


def init(cli, columns, *flags):
    write("data.csv", columns)
    result = succeed(cli, "init", "data.csv", "--label", "y", "--device", "unit", *flags)
    return tomllib.loads(result.stdout)["data"], result


def test_columns_are_sorted_out_and_the_config_works_from_anywhere(cli):
    rng, columns, awkward = np.random.default_rng(1), table(), 'say "hi"\n[server]\\'
    columns |= {
        "patient_id": rng.permutation(600),
        "reading": np.tile(np.arange(200), 3),
        "since boot": np.tile(rng.exponential(size=200).cumsum(), 3),
        awkward: ["same"] * 600,
        "colour": rng.integers(1, 5, 600),
        "heat": np.where(rng.random(600) < 0.05, -9999, rng.normal(20, 2, 600)),
        "damp": [*rng.normal(50, 5, 599), "offline"],
        "billed": np.where(columns["y"], "yes", "no"),
    }
    data, result = init(cli, columns)
    assert [name.split() for name in data["drop"]] == [["patient_id"], ["reading"], ["since", "boot"], awkward.split()]
    assert (data["categories"], data["missing"], data["task"]) == (["colour"], [-9999, "offline"], "classification")
    for text in (result.stdout, result.stderr):
        assert text.count("alone predicts") == 1 and "'billed' alone predicts" in text
    Path("elsewhere").mkdir()
    Path("elsewhere/c.toml").write_text(result.stdout)
    succeed(cli, "simulate", "elsewhere/c.toml", "--set", "server.rounds=1")


@pytest.mark.parametrize("by", ["unit", "y", "a"])
def test_a_file_that_is_merely_sorted_is_split_by_rows_and_loses_no_column(cli, by):
    columns = table()
    order = np.argsort(columns[by], kind="stable")
    data, _ = init(cli, {name: values[order] for name, values in columns.items()})
    assert data["split"] == "rows" and "drop" not in data


@pytest.mark.parametrize(("rows", "devices", "split"), [(600, 3, "last"), (30_000, 10, "devices")])
def test_a_series_is_not_split_by_rows(cli, rows, devices, split):
    walk = np.random.default_rng(2).normal(size=rows).cumsum()
    order = np.arange(rows).reshape(devices, -1).T.ravel()  # the devices take turns, as in a shared log
    columns = {name: values[order] for name, values in (table(rows, devices) | {"b": walk}).items()}
    assert init(cli, columns)[0]["split"] == split


def test_a_sentinel_that_is_a_class_is_only_named(cli):
    columns = table()
    level = np.where(np.arange(600) % 9, np.random.default_rng(3).normal(100, 1, 600), -1)
    data, result = init(cli, columns | {"y": 2 * columns["y"] - 1, "level": level})
    assert "missing" not in data and "-1 seems to stand for no value in 'level'" in result.stderr


def test_an_amount_in_other_units_is_named_and_the_users_choices_stand(cli):
    columns = table()
    data, result = init(cli, columns | {"y": columns["a"] * 1000}, "--set", "data.split=last")
    assert (data["task"], data["split"]) == ("regression", "last") and "'a' alone predicts" in result.stderr


def test_a_wrong_label_is_refused(cli):
    write("data.csv", table())
    result = cli("init", "data.csv", "--label", "z")
    assert (result.returncode, result.stdout) == (2, "") and "no column 'z'" in result.stderr


@pytest.mark.skipif(not SHARED.exists(), reason="needs the shared data")
def test_real_recordings_are_tested_on_whole_devices(cli):
    flags = ["--label", "activity", "--device", "trial", "--site", "room"]
    data = tomllib.loads(succeed(cli, "init", SHARED / "wearable_activity.csv.gz", *flags).stdout)["data"]
    assert (data["drop"], data["categories"], data["split"]) == (["time"], ["antenna"], "devices")


def test_a_key_that_is_written_has_its_meaning_and_no_word_of_being_unset(cli):
    text = init(cli, table())[1].stdout
    assert '# The column to predict.\nlabel = "y"' in text and "Unset" not in text
