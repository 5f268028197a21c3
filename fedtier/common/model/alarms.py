"""The scores by which a model raises alarms, and the thresholds that they are held against."""

from collections import Counter
from collections.abc import Iterable

import numpy as np
import torch

from fedtier.common.compression.update import Weights
from fedtier.common.config.settings import Settings
from fedtier.common.model.metrics import anomalies_in, outputs_and_labels
from fedtier.common.model.model import Model
from fedtier.common.task.examples import Rows
from fedtier.common.task.ranking import Scored, histogram, threshold_of
from fedtier.common.task.spec import TaskSpec
from fedtier.common.task.sums import Kind, Sums
from fedtier.common.task.supervised import Classification

ALARMS = 0.01  # for anomalies, unless `data.alarms` is set
FEWEST_ALARMS = 2  # expected among a device's held-out rows, for it to have a threshold of its own


def alarm_share(settings: Settings) -> float | None:
    """None if the run sets no threshold."""
    return settings.data.alarms or (ALARMS if settings.data.finds_anomalies else None)


def scores_of(model: Model, weights: Weights, rows: Rows) -> Scored | None:
    """None unless the task is anomalies, or has two classes."""
    if model.spec.anomaly:
        return anomalies_in(model, weights, rows)[1]
    if isinstance(model.task, Classification) and len(model.spec.classes) == 2:
        return model.task.ranked(*outputs_and_labels(model, weights, rows))
    return None


def histograms(scored: Scored) -> dict[Kind, dict[int, float]]:
    scores, positive, negative = scored
    kinds: dict[Kind, np.ndarray] = {"positive": positive, "negative": negative, "unlabelled": ~(positive | negative)}
    return {kind: bins for kind, rows in kinds.items() if (bins := histogram(scores[rows]))}


def threshold_from(parts: Iterable[Sums | None], spec: TaskSpec, share: float, *, own: bool = False) -> float | None:
    """From the sums of rows that were not trained on. A device's `own` threshold takes enough of them.

    For anomalies every row counts as normal, because a label must not change what the model does.
    """
    normal = Counter[int]()
    for sums in filter(None, parts):
        for kind, bins in sorted(sums.scores.items()):
            normal.update(bins if spec.anomaly or kind == "negative" else {})
    if not normal or (own and share * normal.total() < FEWEST_ALARMS):
        return None
    score = threshold_of(normal, share)
    return score if spec.anomaly else float(torch.tensor(score, dtype=torch.float64).sigmoid())
