"""Histograms of scores that a device may send, in which no range holds only a few rows.

The ends are borders of fixed bins, so that ranges add up over devices. A reader spreads a range's rows evenly over it.
"""

import math
from collections.abc import Iterable, Iterator, Mapping
from itertools import pairwise
from statistics import NormalDist

import numpy as np

from fedtier.common.task.ranking import Ranking

BINS_PER_UNIT, BINS = 32, 1024  # of asinh(score), so a bin is 0.03 wide near 0, and 3% wide far from it
STEPS = 8  # of a bin, over which rows are spread
TAIL = (1, 0.5, 0.25, 0.1, 0.03, 0.01, 0.001)  # the shares of a tail that lie beyond each cut into ranges
MOST_DOUBT = 0.05  # by how much the unknown order within the ranges may move an area that is shown

Range = tuple[int, int]  # the first bin, and the one after the last
Histogram = Mapping[Range, float]  # rows by range


def ranges_of(scores: np.ndarray, fewest: int) -> list[Range]:
    """Each row's range, which `fewest` rows or more share. A score that is no number counts as the highest."""
    places = np.floor(np.arcsinh(np.nan_to_num(scores, nan=np.inf)) * BINS_PER_UNIT) + BINS // 2
    bins = places.clip(0, BINS - 1).astype(np.int64)
    runs = list(_runs(np.sort(bins), 0, BINS, fewest))
    ranges = [ends for ends, _ in runs]
    # Outer ends that enclosed every row would tell the lowest and the highest score, so they follow from means.
    low, high = (float(run.mean()) + 0.5 for _, run in (runs[0], runs[-1]))
    if len(runs) == 1:
        reach = max(0.5, 2 * float(np.abs(bins - bins.mean()).mean()))
        ranges = [(max(0, math.floor(low - reach)), min(BINS, math.ceil(high + reach)))]
    else:
        ranges[0] = max(0, round(2 * low - ranges[0][1])), ranges[0][1]
        ranges[-1] = ranges[-1][0], min(BINS, round(2 * high - ranges[-1][0]))
    return [ranges[number] for number in np.searchsorted([run[-1] for _, run in runs], bins)]


def _runs(bins: np.ndarray, start: int, stop: int, fewest: int) -> Iterator[tuple[Range, np.ndarray]]:
    """Divide sorted bins into ranges. A cell is all bins or half of a cell, and each cut halves the largest possible.

    That cell must hold `fewest` rows itself, or the cut would tell where the two rows beside it are.
    """
    width = 1 << int(bins[0] ^ bins[-1]).bit_length()  # of the smallest cell that holds them all
    first = int(bins[0]) // width * width
    start, stop = max(start, first), min(stop, first + width)
    cuts = np.arange(start + 1, stop)
    halves = cuts & -cuts
    before, below, after = np.searchsorted(bins, [cuts - halves, cuts, cuts + halves])
    allowed = np.minimum.reduce([below, len(bins) - below, after - before]) >= fewest
    if not allowed.any():
        yield (start, stop), bins
        return
    best = (halves * allowed).argmax()
    yield from _runs(bins[: below[best]], start, int(cuts[best]), fewest)
    yield from _runs(bins[below[best] :], int(cuts[best]), stop, fewest)


def _spread(spans: Iterable[tuple[float, float, float]]) -> np.ndarray:
    """Spread (start, stop, rows) spans, given in bins, over the steps, from the highest score down."""
    found = np.zeros(BINS * STEPS)
    for start, stop, rows in spans:
        first, last = math.floor(start * STEPS), min(len(found), math.ceil(stop * STEPS))
        found[first:last] += np.diff(np.interp(np.arange(first, last + 1) / STEPS, (start, stop), (0, rows)))
    return found[::-1]


def with_tail(histogram: Histogram, among: Histogram) -> Histogram:
    """Spread the top range of one report as a bell's tail with the same mean. `among` has its rows of all kinds.

    That range ends at twice its mean. Taken at its word, it would about double a small device's false alarms.
    """
    if not among or histogram.get(top := max(among)) != among[top]:
        return histogram  # the mean is partly that of other rows
    (start, stop), rows, spread = top, histogram[top], dict(histogram)
    del spread[top]
    if len(among) == 1:  # a lone range reaches to both sides of its mean
        start, rows = (start + stop) // 2, rows * (stop - (start + stop) // 2) / (stop - start)
        spread |= {(top[0], start): histogram[top] - rows} if start > top[0] else {}
    share, bell = min(0.5, among[top] / sum(among.values())), NormalDist()
    cut = -bell.inv_cdf(share)
    unit = (stop - start) / 2 / (bell.pdf(cut) / share - cut)  # bins to a standard deviation
    reaches = {1} | {round(unit * (-bell.inv_cdf(share * left) - cut)) for left in TAIL}
    edges = sorted({min(BINS, start + reach) for reach in reaches})
    beyond = [rows * bell.cdf((start - edge) / unit - cut) / share for edge in edges[:-1]] + [0.0]
    return spread | {ends: more - fewer for ends, (more, fewer) in zip(pairwise(edges), pairwise(beyond), strict=True)}


def threshold_of(normal: Histogram, share: float) -> float:
    """The score that a further normal row exceeds with a chance of `share`, or the top end if the rows are too few."""
    rows = _spread((*ends, count) for ends, count in sorted(normal.items()))
    passed = rows.cumsum()
    above = max(0.0, share * (passed[-1] + 1) - 0.5)  # a new row is as likely to fall into any gap between these
    step = min(int(np.searchsorted(passed, above, "right")), int(np.flatnonzero(rows)[-1]))
    within = min(1.0, 1 - (passed[step] - above) / rows[step])
    return math.sinh((BINS // 2 - (step + within) / STEPS) / BINS_PER_UNIT)


def ranking_of(positives: Histogram, negatives: Histogram) -> Ranking:
    return _ranking(*([(*ends, rows) for ends, rows in each.items()] for each in (positives, negatives)))


def _ranking(*kinds: Iterable[tuple[float, float, float]]) -> Ranking:
    positives, negatives = map(_spread, kinds)
    return Ranking(positives[used := positives + negatives > 0], negatives[used])


def areas_of(positives: Histogram, negatives: Histogram, fewest: int) -> dict[str, float]:
    """Return the areas that rest on `fewest` rows of each kind, and hardly depend on the order within a range."""
    if min(sum(positives.values()), sum(negatives.values())) < fewest:
        return {}

    def beside(ours: Histogram, others: Histogram, on_top: bool) -> Iterator[tuple[float, float, float]]:
        for (start, stop), rows in ours.items():
            if rows:
                width = (stop - start) * rows / (rows + others.get((start, stop), 0))
                yield (max(start, stop - width), stop, rows) if on_top else (start, start + width, rows)

    best, worst = (
        _ranking(beside(positives, negatives, first), beside(negatives, positives, not first)).areas(0.5)
        for first in (True, False)
    )
    return {
        name: area
        for name, area in ranking_of(positives, negatives).areas(0.5).items()
        if max(best.get(name, math.inf) - area, area - worst.get(name, -math.inf)) <= MOST_DOUBT
    }
