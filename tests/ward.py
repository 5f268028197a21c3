"""Small made-up tables, and the commands' output as rows."""

import csv
import io
import json
from pathlib import Path

import numpy as np

from fedtier.onboarding.config_text import toml

SETTINGS = {"data.source": "ward.csv", "data.label": "state", "data.device": "bed", "data.site": "wing"}
SETTINGS |= {"data.drop": ["id"], "data.categories": ["kind"], "data.missing": [-999], "data.public": 60}
BEDS = [("north", "bed 1"), ("north", "BED/1"), ("../south", "server"), ("../south", "床")]


def write(path, columns):
    with Path(path).open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([list(columns), *zip(*columns.values(), strict=True)])


def rows_of(text):
    return list(csv.DictReader(io.StringIO(text)))


def ward(rows=600):
    rng = np.random.default_rng(0)
    pulse = rng.normal(70, 10, rows).round(1)
    return {
        "id": [f"{number:05}" for number in range(rows)],
        "wing": [BEDS[number % 4][0] for number in range(rows)],
        "bed": [BEDS[number % 4][1] for number in range(rows)],
        "pulse": pulse,
        "sugar": np.where(rng.random(rows) < 0.2, -999, rng.normal(5, 1, rows).round(2)),
        "kind": rng.choice(["1", "2.5", "3", ""], rows),
        "diet": rng.choice(["Low salt", "Süß (a+b)", "none"], rows),
        "seen": np.datetime64("2023-01-01T00:00:00") + rng.integers(0, 5e7, rows).astype("m8[s]"),
        "state": np.where(pulse + rng.normal(0, 3, rows) > 80, "Ill", "well"),
    }


def configure(path, settings):
    Path(path).write_text("".join(f"{key} = {toml(value)}\n" for key, value in settings.items()))


def succeed(cli, *arguments):
    result = cli(*arguments)
    assert result.returncode == 0, result.stderr
    return result


def train(cli, settings=SETTINGS, out="run"):
    """Returns the summary's metrics."""
    configure("trial.toml", {"server.rounds": 2, "client.steps": 10} | settings)
    succeed(cli, "simulate", "trial.toml", "--out", out)
    return json.loads(Path(out, "summary.json").read_text())["metrics"]
