"""How well a score ranks the positive rows above the others.

Every row counts by itself: finding one row of a long fault earns nothing for its other rows.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from fedtier.common.runtime.arrays import Array, as_type, like, quietly, to_numpy
from fedtier.common.task.spec import TaskSpec

ROC_AUC, PR_AUC = "roc_auc", "pr_auc"
CURVE_POINTS = 100
# Names that tell which of two classes is the positive one.
NEGATIVE_NAMES = {
    "0", "-1", "false", "f", "no", "n", "negative", "neg", "none", "absent", "off",
    "normal", "nominal", "ok", "good", "healthy", "benign", "pass", "ham",
}  # fmt: skip
_POSITIVE = {
    "true", "yes", "y", "positive", "pos", "present", "anomaly", "anomalous", "abnormal", "outlier", "alarm",
    "fault", "faulty", "fail", "failed", "failure", "bad", "attack", "fraud", "malignant", "spam",
}  # fmt: skip


def positive_class(spec: TaskSpec) -> int:
    """Of two classes, choose the one whose name says so, or else the rarer one, or else the second."""
    names = [name.strip().casefold() for name in spec.schema.levels or spec.classes]
    first, second = ((name in _POSITIVE) - (name in NEGATIVE_NAMES) for name in names)
    if first != second and sorted(names) != ["f", "m"]:
        return int(second > first)
    shares = spec.shares or spec.prior
    return 0 if shares and shares[0] < shares[1] else 1


def log_odds(outputs: Array, spec: TaskSpec) -> Array:
    """The log-odds of the positive class, from outputs of shape (rows, 2), with the class weights undone."""
    yes = positive_class(spec)
    prior = math.log(spec.shares[yes] / spec.shares[1 - yes]) if spec.shares else 0.0
    return as_type(outputs[:, yes], "float64") - as_type(outputs[:, 1 - yes], "float64") + prior


@quietly
def sigmoid(x: Array) -> Array:
    """The logistic function, for NumPy arrays."""
    return 1 / (1 + np.exp(-x))


def predicted_classes(outputs: Array, spec: TaskSpec, threshold: float | None) -> Array:
    """The class with the highest output or, with a threshold, the positive one where its probability reaches that."""
    if threshold is None:
        return like(to_numpy(outputs).argmax(1), outputs)  # several times as fast as in PyTorch
    yes = positive_class(spec)
    return like(np.where(sigmoid(to_numpy(log_odds(outputs, spec))) >= threshold, yes, 1 - yes), outputs)


@dataclass(frozen=True)
class Ranking:
    """The positive and the negative rows at each score, from the highest score down."""

    positives: np.ndarray
    negatives: np.ndarray

    @classmethod
    def of(cls, scores: np.ndarray, positive: np.ndarray) -> Self:
        levels, places = np.unique(-np.nan_to_num(scores, nan=np.inf), return_inverse=True)
        return cls(np.bincount(places, positive, len(levels)), np.bincount(places, ~positive, len(levels)))

    def _precisions(self) -> np.ndarray:
        return np.asarray(self.positives.cumsum() / (self.positives + self.negatives).cumsum())

    def areas(self, fewest: float = 1) -> dict[str, float]:
        """Empty unless there are `fewest` rows of each kind. `pr_auc` is the average precision."""
        positives, negatives = self.positives.sum(), self.negatives.sum()
        if min(positives, negatives) < fewest:
            return {}
        outranking = self.positives.cumsum() - self.positives / 2  # a tie counts as half
        return {
            ROC_AUC: float(outranking @ self.negatives / (positives * negatives)),
            PR_AUC: float(self._precisions() @ self.positives / positives),
        }

    def curve(self) -> list[tuple[float, float]]:
        """(recall, precision), where the recall first reaches each of `CURVE_POINTS` even steps."""
        found = self.positives.cumsum()
        at = np.unique(np.searchsorted(found, np.linspace(0, found[-1], CURVE_POINTS + 1)[1:]))
        return list(zip((found[at] / found[-1]).tolist(), self._precisions()[at].tolist(), strict=True))


class Scored(NamedTuple):
    """Each row's score, and two masks. A row without a label is in neither."""

    scores: np.ndarray
    positive: np.ndarray
    negative: np.ndarray

    @property
    def ranking(self) -> Ranking:
        known = self.positive | self.negative
        return Ranking.of(self.scores[known], self.positive[known])

    def shares_of(self, alarms: np.ndarray) -> dict[str, float]:
        """Return the share that raises an alarm among all rows, the normal rows and the positive rows."""
        kinds = {"alarms": alarms, "false_alarms": alarms[self.negative], "detected": alarms[self.positive]}
        return {name: float(raised.mean()) for name, raised in kinds.items() if len(raised)}
