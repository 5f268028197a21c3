"""What must hold of the release's files. These tests use only the commands, the Python API and documented files."""

import csv
import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file


def succeed(cli, *arguments):
    done = cli(*arguments)
    assert done.returncode == 0 and "damaged" not in done.stderr, done.stderr
    return done.stdout


def history(run):
    return [json.loads(line) for line in Path(run, "history.jsonl").read_text().splitlines()]


def weights(folder):
    return load_file(Path(folder, "model.safetensors"))


def assert_same_weights(found, expected):
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-5)


def assert_predicts_as_released(cli, folder, name):
    found = list(csv.DictReader(succeed(cli, "predict", folder, "new.csv", "--probabilities").splitlines()))
    expected = list(csv.DictReader(Path("expected", name).read_text().splitlines()))
    given = Path("new.csv").read_text().splitlines()[0].split(",")
    assert len(found) == len(expected) == 20
    for ours, theirs in zip(found, expected, strict=True):
        for column, cell in theirs.items():
            if column in (*given, "prediction"):
                assert ours[column] == cell
            else:
                assert float(ours[column]) == pytest.approx(float(cell), abs=1e-4)


def assert_went_on(run, before, name, more=1):
    """The RUN has `more` rounds than the history `before`, and took them from the weights that it had reached.

    The method may have changed, so its model need only be much nearer to those than a first round's model is.
    """
    assert history(run)[:-more] == before
    assert [line["round"] for line in history(run)] == list(range(1, len(before) + more + 1))
    reached, first = (load_file(f"expected/{name}-{moment}.safetensors") for moment in ("reached", "first"))

    def distance(model):
        return sum((model[key] - value).square().sum() for key, value in reached.items() if value.ndim == 2) ** 0.5

    assert 0 < distance(weights(run)) < distance(first) / 3
