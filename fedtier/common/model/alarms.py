"""The scores by which a model raises alarms."""

from typing import NamedTuple

import numpy as np

from fedtier.common.compression.update import Weights
from fedtier.common.model.metrics import outputs_and_labels
from fedtier.common.model.model import Model
from fedtier.common.task.examples import Rows
from fedtier.common.task.ranking import histogram
from fedtier.common.task.sums import Kind
from fedtier.common.task.supervised import Classification


class Scored(NamedTuple):
    scores: np.ndarray
    positive: np.ndarray


def scores_of(model: Model, weights: Weights, rows: Rows) -> Scored | None:
    """None unless the task has two classes."""
    if isinstance(model.task, Classification) and len(model.spec.classes) == 2:
        return Scored(*model.task.ranked(*outputs_and_labels(model, weights, rows)))
    return None


def histograms(scored: Scored) -> dict[Kind, dict[int, float]]:
    scores, positive = scored
    return {"positive": histogram(scores[positive]), "negative": histogram(scores[~positive])}
