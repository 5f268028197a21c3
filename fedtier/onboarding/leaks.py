"""Two kinds of leakage that inflate a test score: rows that resemble their neighbours, and columns with the label."""

import warnings
from collections.abc import Sequence
from itertools import compress

import numpy as np

from fedtier.common.runtime.seeds import generator
from fedtier.data.schema.levels import levels_of
from fedtier.data.table import Column
from fedtier.onboarding.survey import Sample, is_monotone, steps_of

ALIKE = 0.3  # lag-1 autocorrelation above which a column follows its previous row
NEAR_PERFECT = 0.98  # balanced accuracy, or R²
NEAR_PERFECT_FLAGS = 0.93  # lower, as a few failures are usually of no listed kind
LEAST_GAIN = 0.004  # in a tree's impurity: about what a flag for a hundredth of a class brings
LEAST_ROWS = 20
BINS = 50  # that stand in for classes where the label is an amount


def targets(label: Column, classification: bool) -> np.ndarray:
    """Class numbers or amounts; NaN where a row has no label."""
    if not classification:
        return label.numbers
    codes = levels_of(label).codes
    return np.where(codes >= 0, codes, np.nan)


def autocorrelation(values: np.ndarray, groups: np.ndarray, follows: np.ndarray) -> float:
    """At lag 1, of the ranks about their group's mean, so that neither outliers nor sorting by group count."""
    known = ~np.isnan(values)
    pairs = follows & known[1:] & known[:-1] & (groups[1:] == groups[:-1])
    if pairs.sum() < LEAST_ROWS:
        return 0.0
    ranks = np.where(known, np.searchsorted(np.sort(values[known]), values), 0.0)
    rest = ranks - (np.bincount(groups, ranks) / np.bincount(groups, known).clip(1))[groups]
    before, after = rest[:-1][pairs], rest[1:][pairs]
    if before @ after <= 4 * np.linalg.norm(before * after):  # may be chance, as when a rare flag is set twice running
        return 0.0
    return float(before @ after / (np.linalg.norm(before) * np.linalg.norm(after)))


def serial_columns(sample: Sample, features: Sequence[Column], y: np.ndarray, classification: bool) -> list[str]:
    """The columns that follow their previous row, if they are enough to make the rows a series."""
    keys = [sample.owners]
    if is_monotone(np.diff(y)[sample.follows]) or classification:
        edges = np.unique(y) if classification else np.nanquantile(y, np.linspace(0, 1, BINS + 1)[1:-1])
        keys.append(np.searchsorted(edges, y))
    # The file may also be sorted by a column of names that was not given as the device.
    for column in features:
        if 1 < len(column.texts) == np.count_nonzero(np.diff(column.codes)) + 1 <= len(y) // LEAST_ROWS:
            keys.append(column.codes)
    groups = np.unique(np.stack(keys), axis=1, return_inverse=True)[1].ravel()
    varying = [column for column in features if not is_monotone(steps_of(column, sample))]
    serial = [column.name for column in varying if autocorrelation(column.numbers, groups, sample.follows) > ALIKE]
    return serial if len(serial) >= min(3, len(varying) / 4) else []


def leaking_columns(features: Sequence[Column], y: np.ndarray, classification: bool) -> list[tuple[list[str], float]]:
    """Columns from which a small tree predicts the held-out half of the rows almost perfectly, and its score.

    Each column is tried alone, and then the remaining flags together.
    """
    from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor  # type: ignore[import-untyped]

    rows = generator("giveaways").permutation(np.flatnonzero(~np.isnan(y)))
    if len(rows) < LEAST_ROWS:
        return []
    train, withheld = rows[0::2], rows[1::2]
    _, classes, counts = np.unique(y[withheld], return_inverse=True, return_counts=True)
    if len(counts) < 2:
        return []
    tree = (
        DecisionTreeClassifier(max_leaf_nodes=16 + 2 * len(counts), class_weight="balanced", random_state=0)
        if classification
        else DecisionTreeRegressor(max_leaf_nodes=64, random_state=0)
    )
    if not classification:
        # The tree takes a tiny variance for none, and rounds it away beside a large mean.
        y = (y - y[rows].mean()) / y[rows].std()

    def score_of(x: np.ndarray) -> float:
        guesses = tree.fit(x[train], y[train]).predict(x[withheld])
        if classification:
            return float(np.average(guesses == y[withheld], weights=1 / counts[classes]))
        return float(1 - np.mean((guesses - y[withheld]) ** 2) / np.var(y[withheld]))

    found, flags = list[tuple[list[str], float]](), {}
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # that there are many classes
        for column in features:
            if (score := score_of(_ordered(column, y, train)[:, None])) >= NEAR_PERFECT:
                found.append(([column.name], score))
            elif len((levels := levels_of(column)).keys) <= 2:
                flags[column.name] = levels.codes
        if len(flags) > 1:
            # A flag that is set in a row or two may be missing from either half, so all rows choose the flags.
            x = np.stack(list(flags.values()), 1)
            used = tree.set_params(min_impurity_decrease=LEAST_GAIN).fit(x[rows], y[rows]).feature_importances_ > 0
            tree.set_params(min_impurity_decrease=0.0)
            if used.sum() > 1 and (score := score_of(x[:, used])) >= NEAR_PERFECT_FLAGS:
                found.append((list(compress(flags, used)), score))
    return found


def _ordered(column: Column, y: np.ndarray, train: np.ndarray) -> np.ndarray:
    """Numbers that a tree can split: a text becomes the mean label of its training rows, a number its rank."""
    codes = levels_of(column).codes + 2 if column.texts else None
    if codes is None:
        return np.unique(column.numbers, return_inverse=True)[1].astype(np.float64)  # NaN ranks last
    size = int(codes.max()) + 1
    means = np.bincount(codes[train], y[train], size) / np.bincount(codes[train], minlength=size).clip(1)
    return np.unique(means, return_inverse=True)[1][codes].astype(np.float64)
