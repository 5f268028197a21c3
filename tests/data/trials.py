"""Small files, and the trials that are made of them."""

from pathlib import Path

import torch

from fedtier.common.config.loading import resolve
from fedtier.common.task.examples import joined
from fedtier.data.files import read
from fedtier.data.table import Reading, key
from fedtier.data.trial import load_trial
from tests.ward import write


def save(path, columns):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    write(path, columns)
    return str(path)


def table_of(columns, spelt=()):
    return read(Path(save("table.csv", columns)), Reading(spelt=frozenset(map(key, spelt))))


def counted(rows=40, start=0, **others):
    """Column `a` numbers the rows, so that each can be followed. The labels take turns."""
    return {"a": range(start, start + rows), "label": (["no", "yes"] * rows)[:rows], **others}


def settings_of(others=(), **data):
    return resolve({"test": {f"data.{name}": value for name, value in data.items()} | dict(others)})


def trial_of(others=(), start=None, **data):
    return load_trial(settings_of(others, **data), start)


def public(trial):
    return joined(list(vars(trial.pools).values()))


def numbers(trial, rows):
    """Column `a` of these rows, as it was in the file."""
    feature = trial.spec.schema.features[0]
    assert feature.name == "a"
    return (rows.x[:, 0].double() * feature.scale + feature.centre).round().int().tolist()


def assert_same_rows(one, other):
    def parts(trial):
        return [vars(rows) for rows in (trial.test, public(trial), *trial.devices.values())]

    torch.testing.assert_close(parts(one), parts(other), rtol=0, atol=0)
