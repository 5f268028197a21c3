"""Makes a device's personal model, by adapting the run's final model to its rows where that scores better."""

import math
from collections.abc import Iterator

import numpy as np

from fedtier.common.compression.update import Weights
from fedtier.common.config.settings import Settings
from fedtier.common.model.abstract import AbstractModel
from fedtier.common.model.local import Local
from fedtier.common.model.metrics import outputs_and_labels, row_metrics
from fedtier.common.model.outputs import outputs_of
from fedtier.common.runtime.arrays import Array, copied, like, to_numpy
from fedtier.common.runtime.kernels import kernels
from fedtier.common.task.examples import RowsOf
from fedtier.common.task.parts import in_memory
from fedtier.common.training.baselines import schedule_to_adapt, trained_from

KEPT = (0.6, 1.0)  # shares of fine-tuning's change: going only part of the way keeps more of what the fleet has taught


def with_local(
    model: AbstractModel, shared: Weights, local: Weights | None, rows: RowsOf[Array], settings: Settings
) -> Weights:
    """The shared model with the device's `local` values, which are None if it has never trained.

    Local statistics are estimated anew, because the shared layers have moved since the device last trained.
    """
    places = Local.of(model.layout, settings.client.local)
    return model.with_statistics(places.filled(shared, local) if local else shared, rows, places.buffers)


def personal_weights(
    model: AbstractModel,
    shared: Weights,
    local: Weights | None,
    rows: RowsOf[Array],
    steering: RowsOf[Array],
    settings: Settings,
    name: str,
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
        gains = np.stack([before - errors_of(model, weights, steering) for weights in kind])
        best = int(gains.mean(1).argmax())
        if gains[best].mean() > gains[best].std() / math.sqrt(len(steering)):  # by a standard error
            return kind[best]
    return own


def candidates(
    model: AbstractModel, own: Weights, rows: RowsOf[Array], settings: Settings, name: str
) -> Iterator[list[Weights]]:
    """Yield the candidate weights in groups, with the most strongly adapted group first."""
    buffers, shifted = model.layout.buffers, with_own_classes(model, own, rows)
    tuned = trained_from(shifted, model, rows, settings, name, schedule_to_adapt(model, rows, settings))
    change = tuned.parameters - shifted.parameters
    between = (Weights(tuned.parameters - (1 - share) * change, tuned.buffers) for share in KEPT)
    yield [model.with_statistics(weights, rows, buffers) for weights in between]
    yield [model.with_statistics(own, rows, buffers), shifted]


def with_own_classes(model: AbstractModel, weights: Weights, rows: RowsOf[Array]) -> Weights:
    """By Bayes' rule, each class's score gains the log of how much commoner it is here than the model takes it to be.

    That goes into the bias of the outputs. A model that has none is left as it is.
    """
    spec = model.spec
    biases = [slot for slot in model.layout.parameters if slot.shape == (spec.outputs,)]
    if not model.supervised or not spec.classes or not biases:
        return weights
    counts = np.bincount(to_numpy(rows.y), to_numpy(spec.row_weights(rows.y)), spec.outputs) + 0.5
    assumed = np.array(spec.prior) if spec.prior and not spec.shares else 1 / spec.outputs
    offsets = np.log(counts / counts.sum() / assumed).astype(np.float32)
    shifted = Weights(copied(weights.parameters), weights.buffers)
    shifted.parameters[biases[-1].span] += like(offsets, weights.parameters)
    x = in_memory(rows.take(np.arange(1))).x
    change = to_numpy(outputs_of(model, shifted, x) - outputs_of(model, weights, x))[0] - offsets
    return shifted if change.max() - change.min() < 1e-2 else weights


def errors_of(model: AbstractModel, weights: Weights, rows: RowsOf[Array]) -> np.ndarray:
    """Each row's loss or, for classes, its Brier score, which one confident mistake among few rows cannot dominate."""
    if model.supervised and model.spec.classes:
        outputs, y = outputs_and_labels(model, weights, rows)
        missed = to_numpy(kernels(outputs).softmax(outputs, 1))
        missed[np.arange(len(y)), to_numpy(y)] -= 1
        errors = np.square(missed).sum(1)
    else:
        errors = to_numpy(row_metrics(model, weights, rows)["loss"])
    worst = float(np.finfo(np.float32).max)
    weighted = errors.astype(np.float64) * to_numpy(model.spec.row_weights(rows.y))
    return np.where(np.isfinite(weighted), weighted, worst)
