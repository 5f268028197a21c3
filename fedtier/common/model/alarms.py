"""The scores by which a model raises alarms, and the thresholds that they are held against."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping
from itertools import compress

import numpy as np

from fedtier.common.compression.update import Weights
from fedtier.common.config.settings import Settings
from fedtier.common.model.abstract import AbstractModel
from fedtier.common.model.metrics import anomalies_in, outputs_and_labels
from fedtier.common.runtime.arrays import Array
from fedtier.common.task.examples import RowsOf
from fedtier.common.task.ranges import Range, ranges_of, threshold_of, with_tail
from fedtier.common.task.ranking import Scored, sigmoid
from fedtier.common.task.spec import TaskSpec
from fedtier.common.task.sums import FEWEST_ROWS, Kind, Sums, added, bounded
from fedtier.common.task.supervised import Classification

ALARMS = 0.01  # for anomalies, unless `data.alarms` is set
FEWEST_ALARMS = 2  # expected among a device's held-out rows, for it to have a threshold of its own
TOO_MANY = 10  # times its share of alarms, from which a device with few rows leaves the fleet's threshold
# A device is out of line if its high scores lie above the usual device's by both of these multiples.
BEYOND_SCORES = 2  # of the distance from the usual device's median score to its high scores
BEYOND_DEVICES = 10  # of the median deviation of the devices' high scores


def alarm_share(settings: Settings) -> float | None:
    """None if the run sets no threshold."""
    return settings.data.alarms or (ALARMS if settings.data.finds_anomalies else None)


def scores_of(model: AbstractModel, weights: Weights, rows: RowsOf[Array]) -> Scored | None:
    """None unless the task is anomalies, or has two classes."""
    if model.spec.anomaly:
        return anomalies_in(model, weights, rows)[1]
    if isinstance(model.task, Classification) and len(model.spec.classes) == 2:
        return model.task.ranked(*outputs_and_labels(model, weights, rows))
    return None


def histograms(scored: Scored) -> dict[Kind, dict[Range, float]]:
    """Each range holds FEWEST_ROWS of all kinds together. Labels have no say in where the ranges lie."""
    scores, positive, negative = scored
    kinds: dict[Kind, np.ndarray] = {"positive": positive, "negative": negative, "unlabelled": ~(positive | negative)}
    ranges = ranges_of(scores, FEWEST_ROWS)
    # Sorted, or the order of the keys would tell the range of the first row.
    return {kind: dict(Counter(sorted(compress(ranges, rows)))) for kind, rows in kinds.items() if rows.any()}


def normal_in(parts: Iterable[Sums | None], spec: TaskSpec) -> Sums:
    """Add up the scores of the normal rows in one node's reports.

    For anomalies every row counts as normal, because a label must not change what the model does.
    """
    normal = []
    for part in filter(None, parts):
        every, negative = (
            {ends: rows for ends, rows in histogram.items() if rows >= 1}  # no true range has less
            for histogram in (part.in_ranges(part.scores), part.in_ranges(["negative"]))
        )
        ranges = with_tail(every if spec.anomaly else negative, every)
        normal.append(Sums(part.rows, {}, {}, {"negative": dict(ranges)} if part.scores else {}))
    return added(normal)


def threshold_from(total: Sums | None, spec: TaskSpec, share: float) -> float | None:
    """`total` is from `normal_in`, of rows that were not trained on."""
    if not total or not (normal := total.in_ranges(["negative"])):
        return None
    score = threshold_of(normal, share)
    return score if spec.anomaly else float(sigmoid(np.float64(score)))


def own_threshold(total: Sums, spec: TaskSpec, share: float, fleet: float | None) -> float | None:
    """A device has one if it has rows enough, or if even its few rows show that the `fleet`'s is far too low for it."""
    if not (rows := round(sum(total.in_ranges(["negative"]).values()))):
        return None
    # Windows overlap, so their alarms come in runs, and a few hundred of them tell little of the highest scores.
    fewest = max(FEWEST_ALARMS, math.sqrt(spec.shape[0])) if spec.schema.has_windows else FEWEST_ALARMS
    common = threshold_from(total, spec, min(0.5, max(TOO_MANY * share, FEWEST_ROWS / rows)))
    is_flooded = fleet is not None and common is not None and common > fleet
    return threshold_from(total, spec, share) if share * rows >= fewest or is_flooded else None


def out_of_line(devices: Mapping[str, Sums], share: float) -> list[str]:
    """The minority of devices whose highest scores are far above those of the others, by `normal_in`.

    One fault on one device can fill the whole fleet's share of alarms, and a threshold above it would find nothing.
    """
    normal = {name: found for name, sums in bounded(devices).items() if (found := sums.in_ranges(["negative"]))}
    if len(normal) < 3:
        return []
    rows = np.array([sum(found.values()) for found in normal.values()])

    def scores_at(shares: np.ndarray | float) -> np.ndarray:
        return np.array(list(map(threshold_of, normal.values(), np.broadcast_to(shares, len(rows)))))

    def usual(values: np.ndarray) -> float:
        return -float(np.quantile(-values, 0.5, weights=rows, method="inverted_cdf"))  # the higher of two medians

    share = max(share, min(0.25, FEWEST_ALARMS / usual(rows)))  # beyond that, small devices' scores are guessed
    top = usual(tops := scores_at(share))
    limit = top + max(0, BEYOND_SCORES * (top - usual(scores_at(0.5))), BEYOND_DEVICES * usual(abs(tops - top)))
    # A few high scores on a small device are chance, so it takes as many as one range holds.
    return sorted(compress(normal, scores_at(np.maximum(share, np.minimum(0.5, FEWEST_ROWS / rows))) > limit))
