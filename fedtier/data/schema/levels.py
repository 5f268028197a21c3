"""Columns whose cells are names: categories, classes, devices and sites."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from fedtier.data.table import Codes, Column, key

UNSEEN, MISSING = -1, -2


def level(spelling: str) -> str:
    """What a cell is matched by: `3`, `3.0` and ` 3` are one level, and so are `Yes` and `yes`."""
    text = key(spelling)
    with suppress(ValueError):
        # Beyond 15 digits a float would merge ids that differ.
        if "_" not in text and math.isfinite(number := float(text)) and abs(number) < 1e15:
            return _of_number(number)
    return text


def _of_number(number: float) -> str:
    return f"{number + 0.0:.15g}"  # + 0.0 turns −0 into 0


def _order(name: str) -> tuple[float, str]:
    with suppress(ValueError):
        if math.isfinite(number := float(name)):
            return number, name
    return math.inf, name


@dataclass(frozen=True)
class Levels:
    keys: list[str]  # numbers in ascending order, then texts in alphabetical order
    spellings: list[str]  # the commonest of each
    codes: Codes  # of each row; MISSING where it has none


def levels_of(column: Column) -> Levels:
    cells, spellings, keys = _cells(column)
    counts = np.bincount(cells + 1, minlength=len(keys) + 1)[1:]
    totals: dict[tuple[str, str], int] = {}
    for i in np.flatnonzero(counts):
        totals[keys[i], spellings[i]] = totals.get((keys[i], spellings[i]), 0) + int(counts[i])
    spelt = dict(sorted(totals, key=lambda pair: (totals[pair], -len(pair[1]), pair[1])))
    ordered = sorted(spelt, key=_order)
    return Levels(ordered, [spelt[name] for name in ordered], _recoded(cells, keys, ordered))


def look_up(column: Column, known: Sequence[str]) -> Codes:
    """Each row's place among the levels `known`, or UNSEEN, or MISSING."""
    cells, _, keys = _cells(column)
    return _recoded(cells, keys, known)


def _recoded(cells: Codes, keys: Sequence[str], known: Sequence[str]) -> Codes:
    places = {name: place for place, name in enumerate(known)}
    return np.array([*(places.get(name, UNSEEN) for name in keys), MISSING], np.int32)[cells]


def _cells(column: Column) -> tuple[Codes, list[str], list[str]]:
    """A code for every cell that is not missing (else −1), with the spelling and the level of each code."""
    cells, keys = column.codes, [level(text) for text in column.texts]
    numeric = ~np.isnan(column.numbers)
    if (both := np.flatnonzero(numeric & (cells >= 0))).size:
        # Only the reader knows that this file's 1,5 is 1.5.
        values = np.full(len(keys), np.nan)
        values[cells[both]] = column.numbers[both]
        keys = [_of_number(value) if abs(value) < 1e15 else name for name, value in zip(keys, values, strict=True)]
    bare = numeric & (cells < 0)
    if not bare.any():
        return cells, column.texts, keys
    distinct = np.unique(column.numbers[bare])
    cells = np.where(bare, len(keys) + np.searchsorted(distinct, column.numbers), cells).astype(np.int32)
    names = [_of_number(number) for number in distinct]
    return cells, column.texts + names, keys + names
