"""Columns that give the label away, and so inflate a test score."""

import functools
import warnings
from collections.abc import Sequence
from itertools import compress
from typing import Any

import numpy as np

from fedtier.common.runtime.seeds import generator
from fedtier.data.schema.levels import levels_of
from fedtier.data.splits.serial import LEAST_ROWS
from fedtier.data.table import Column

NEAR_PERFECT = 0.98  # balanced accuracy, or R²
NEAR_PERFECT_FLAGS = 0.93  # lower, as a few failures are usually of no listed kind
LEAST_GAIN = 0.004  # in a tree's impurity: about what a flag for a hundredth of a class brings


def leaking_columns(features: Sequence[Column], y: np.ndarray, classification: bool) -> list[tuple[list[str], float]]:
    """Columns from which a small tree predicts the held-out half of the rows almost perfectly, and its score.

    Each column is tried alone, and then the remaining flags together.
    """
    rows = generator("giveaways").permutation(np.flatnonzero(~np.isnan(y)))
    if len(rows) < LEAST_ROWS:
        return []
    train, withheld = rows[0::2], rows[1::2]
    _, classes, counts = np.unique(y[withheld], return_inverse=True, return_counts=True)
    if len(counts) < 2:
        return []
    leaves = 16 + 2 * len(counts) if classification else 64
    if not classification:
        # The tree takes a tiny variance for none, and rounds it away beside a large mean.
        y = (y - y[rows].mean()) / y[rows].std()

    @functools.cache
    def tree() -> Any:
        """Made only where a column may leak, as the import takes longer than all the rest of a small table."""
        from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor  # type: ignore[import-untyped]

        if classification:
            return DecisionTreeClassifier(max_leaf_nodes=leaves, class_weight="balanced", random_state=0)
        return DecisionTreeRegressor(max_leaf_nodes=leaves, random_state=0)

    def at_most(groups: np.ndarray, spared: int) -> float:
        """The best score of any guesses that are constant in each group of withheld rows, but for `spared` groups."""
        errors = _wrong_shares(groups, classes, counts) if classification else _unexplained(groups, y[withheld])
        return 1 - float(np.sort(errors)[::-1][spared:].sum())

    def may_leak(x: np.ndarray) -> bool:
        """A tree cuts one column in fewer places than it has leaves, so most stretches of its rows stay whole."""
        ranks = x[withheld].argsort(kind="stable").argsort()
        return at_most(ranks * min(4 * leaves, len(ranks) // 3) // len(ranks), leaves - 1) >= NEAR_PERFECT

    def score_of(x: np.ndarray) -> float:
        guesses = tree().fit(x[train], y[train]).predict(x[withheld])
        if classification:
            return float(np.average(guesses == y[withheld], weights=1 / counts[classes]))
        return float(1 - np.mean((guesses - y[withheld]) ** 2) / np.var(y[withheld]))

    found, flags = list[tuple[list[str], float]](), {}
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # that there are many classes
        for column in features:
            if may_leak(x := _ordered(column, y, train)) and (score := score_of(x[:, None])) >= NEAR_PERFECT:
                found.append(([column.name], score))
            elif len((levels := levels_of(column)).keys) <= 2:
                flags[column.name] = levels.codes
        if len(flags) > 1:
            # A flag that is set in a row or two may be missing from either half, so all rows choose the flags.
            x = np.stack(list(flags.values()), 1)
            if at_most(np.unique(x[withheld], axis=0, return_inverse=True)[1].ravel(), 0) < NEAR_PERFECT_FLAGS:
                return found
            used = tree().set_params(min_impurity_decrease=LEAST_GAIN).fit(x[rows], y[rows]).feature_importances_ > 0
            tree().set_params(min_impurity_decrease=0.0)
            if used.sum() > 1 and (score := score_of(x[:, used])) >= NEAR_PERFECT_FLAGS:
                found.append((list(compress(flags, used)), score))
    return found


def _wrong_shares(groups: np.ndarray, classes: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """What the best single class for each group takes off the balanced accuracy."""
    pairs, rows = np.unique(groups * len(counts) + classes, return_counts=True)
    group, shares = pairs // len(counts), rows / counts[pairs % len(counts)] / len(counts)
    np.maximum.at(best := np.zeros(group[-1] + 1), group, shares)
    return np.asarray(np.bincount(group, shares) - best)


def _unexplained(groups: np.ndarray, y: np.ndarray) -> np.ndarray:
    """What the mean of each group takes off R²."""
    means = np.bincount(groups, y) / np.bincount(groups)
    return np.asarray(np.bincount(groups, (y - means[groups]) ** 2) / (len(y) * y.var()))


def _ordered(column: Column, y: np.ndarray, train: np.ndarray) -> np.ndarray:
    """Numbers that a tree can split: a text becomes the mean label of its training rows, a number its rank."""
    codes = levels_of(column).codes + 2 if column.texts else None
    if codes is None:
        return np.unique(column.numbers, return_inverse=True)[1].astype(np.float64)  # NaN ranks last
    size = int(codes.max()) + 1
    means = np.bincount(codes[train], y[train], size) / np.bincount(codes[train], minlength=size).clip(1)
    return np.unique(means, return_inverse=True)[1][codes].astype(np.float64)
