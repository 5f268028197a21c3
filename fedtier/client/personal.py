"""A device's own model: the run's final one with its local values, adapted to its rows where that is seen to help."""

import math
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from fedtier.common.compression.update import Weights
from fedtier.common.config.settings import Settings
from fedtier.common.model.local import Local
from fedtier.common.model.metrics import outputs_and_labels, row_metrics
from fedtier.common.model.model import Model
from fedtier.common.model.outputs import outputs_of
from fedtier.common.task.datasets import in_memory
from fedtier.common.task.examples import Rows
from fedtier.common.training.baselines import trained_from
from fedtier.common.training.statistics import with_statistics

KEPT = (0.6, 1.0)  # shares of fine-tuning's change: going only part of the way keeps more of what the fleet has taught


def with_local(model: Model, shared: Weights, local: Weights | None, rows: Rows, settings: Settings) -> Weights:
    """The shared model with the device's `local` values, which are None if it has never trained.

    Local statistics are estimated anew, because the shared layers have moved since the device last trained.
    """
    places = Local.of(model.layout, settings.client.local)
    return with_statistics(model, places.filled(shared, local) if local else shared, rows, places.buffers)


def personal_weights(
    model: Model, shared: Weights, local: Weights | None, rows: Rows, steering: Rows, settings: Settings, name: str
) -> Weights:
    """The weights for this device to use. They are `shared` itself if nothing is local and nothing scores better.

    Candidates are made of the training `rows` alone, and are chosen among on the `steering` rows alone.
    """
    own = with_local(model, shared, local, rows, settings)
    if not settings.client.personalise or not len(rows) or not len(steering):
        return own
    before = errors_of(model, own, steering)
    # The first kind that helps is taken. Few steering rows would pick the best of all mostly by chance.
    for kind in candidates(model, own, rows, settings, name):
        gains = torch.stack([before - errors_of(model, weights, steering) for weights in kind])
        best = int(gains.mean(1).argmax())
        if gains[best].mean() > gains[best].std(correction=0) / math.sqrt(len(steering)):  # by a standard error
            return kind[best]
    return own


def candidates(model: Model, own: Weights, rows: Rows, settings: Settings, name: str) -> Iterator[list[Weights]]:
    """By kind, the most adapted first."""
    buffers, shifted = model.layout.buffers, with_own_classes(model, own, rows)
    tuned = trained_from(shifted, model, rows, settings, name)
    between = (Weights(shifted.parameters.lerp(tuned.parameters, share), tuned.buffers) for share in KEPT)
    yield [with_statistics(model, weights, rows, buffers) for weights in between]
    yield [with_statistics(model, own, rows, buffers), shifted]


def with_own_classes(model: Model, weights: Weights, rows: Rows) -> Weights:
    """By Bayes' rule, each class's score gains the log of how much commoner it is here than the model takes it to be.

    That goes into the bias of the outputs. A model that has none is left as it is.
    """
    spec = model.spec
    biases = [slot for slot in model.layout.parameters if slot.shape == (spec.outputs,)]
    if not model.supervised or not spec.classes or not biases:
        return weights
    counts = torch.bincount(rows.y, spec.row_weights(rows.y), spec.outputs) + 0.5
    assumed = torch.tensor(spec.prior) if spec.prior and not spec.shares else 1 / spec.outputs
    offsets: Tensor = (counts / counts.sum() / assumed).log()
    shifted = Weights(weights.parameters.clone(), weights.buffers)
    shifted.parameters[biases[-1].span] += offsets.to(model.device)
    x = in_memory(rows.take(np.arange(1))).x
    change = (outputs_of(model, shifted, x) - outputs_of(model, weights, x))[0] - offsets
    return shifted if change.max() - change.min() < 1e-2 else weights


def errors_of(model: Model, weights: Weights, rows: Rows) -> Tensor:
    """Each row's loss or, for classes, its Brier score, which one confident mistake among few rows cannot dominate."""
    if model.supervised and model.spec.classes:
        outputs, y = outputs_and_labels(model, weights, rows)
        errors = (outputs.softmax(1) - torch.nn.functional.one_hot(y, model.spec.outputs)).square().sum(1)
    else:
        errors = row_metrics(model, weights, rows)["loss"]
    worst = torch.finfo(torch.float32).max
    return (errors * model.spec.row_weights(rows.y)).nan_to_num(worst, worst, worst).double()
