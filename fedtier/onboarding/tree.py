"""A decision tree on one column. Importing scikit-learn's would double the time of `init`."""

import heapq
from collections.abc import Callable

import numpy as np

# For labels in order and their weights: the squared length of the weighted sum of the first 1, 2, ... of them.
Squares = Callable[[np.ndarray, np.ndarray], np.ndarray]


def _of_amounts(y: np.ndarray, weights: np.ndarray) -> np.ndarray:
    return np.asarray(np.cumsum(y * weights) ** 2)


def _of_classes(y: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Classes count as one-hot vectors, whose variance is the Gini impurity. A class's rows all weigh the same."""
    order, earlier = np.argsort(y, kind="stable"), np.empty(len(y))
    earlier[order] = np.arange(len(y)) - np.searchsorted(y[order], y[order])
    return np.asarray(np.cumsum(weights**2 * (2 * earlier + 1)))


def _cuts(x: np.ndarray, y: np.ndarray, weights: np.ndarray, squares: Squares, leaves: int) -> np.ndarray:
    """Where the leaves after the first begin, in rows sorted by `x`. The cut that removes most variance goes first."""
    waiting: list[tuple[float, int, int, int]] = []

    def consider(start: int, end: int) -> None:
        part, own, allowed = y[start:end], weights[start:end], np.flatnonzero(np.diff(x[start:end]))
        if len(allowed) and (part != part[0]).any():
            left, right = (squares(part[::way], own[::way]) / np.cumsum(own[::way]) for way in (1, -1))
            gains = left[allowed] + right[::-1][allowed + 1] - left[-1]
            heapq.heappush(waiting, (-gains.max(), start, start + 1 + int(allowed[gains.argmax()]), end))

    consider(0, len(x))
    cuts: list[int] = []
    while waiting and len(cuts) + 1 < leaves:
        _, start, cut, end = heapq.heappop(waiting)
        cuts.append(cut)
        consider(start, cut)
        consider(cut, end)
    return np.array(sorted(cuts), np.int64)


def predicted(x: np.ndarray, y: np.ndarray, new: np.ndarray, leaves: int, classification: bool) -> np.ndarray:
    """The labels that a tree grown on `x` and `y` gives to `new`. Every class weighs the same."""
    order = np.argsort(x, kind="stable")
    x, y = x[order], y[order]
    if classification:
        classes, codes, counts = np.unique(y, return_inverse=True, return_counts=True)
        codes = codes.astype(np.min_scalar_type(len(classes)))  # small types sort in linear time
        cuts = _cuts(x, codes, 1 / counts[codes], _of_classes, leaves)
        values = [
            classes[(np.bincount(leaf, minlength=len(counts)) / counts).argmax()] for leaf in np.split(codes, cuts)
        ]
    else:
        cuts = _cuts(x, y - y.mean(), np.ones(len(y)), _of_amounts, leaves)
        values = [leaf.mean() for leaf in np.split(y, cuts)]
    return np.asarray(np.array(values)[np.searchsorted((x[cuts - 1] + x[cuts]) / 2, new)])
