"""The basis of a private round, as each node works it out from the shared public rows."""

import threading
from weakref import WeakKeyDictionary

import numpy as np

from fedtier.common.compression.update import Weights
from fedtier.common.config.settings import Settings
from fedtier.common.model.abstract import AbstractModel
from fedtier.common.privacy.basis import Basis
from fedtier.common.protocol.run_setup import RunSetup
from fedtier.common.runtime.arrays import Array, to_numpy
from fedtier.common.task.examples import RowsOf
from fedtier.common.training.whitening import SAMPLES

_known: WeakKeyDictionary[Weights, Basis] = WeakKeyDictionary()  # the nodes of one process share their models
_lock = threading.Lock()


def whitened_basis(settings: Settings, model: AbstractModel, weights: Weights, shared: RowsOf[Array]) -> Basis:
    """Without `client.whiten`, or without rows, the coordinates are the parameters themselves."""
    spans = [slot.span for slot in model.layout.parameters]
    if not settings.client.whiten or not len(shared):
        return Basis.of(spans, ())
    rows = shared.take(np.linspace(0, len(shared) - 1, min(len(shared), SAMPLES), dtype=np.int64))
    layers = model.passes.layer_inputs(weights, rows, SAMPLES)
    return Basis.of(spans, [(layer.weight, layer.bias, to_numpy(layer.inputs)) for layer in layers])


def basis_for(setup: RunSetup, weights: Weights) -> Basis:
    with _lock:
        if weights not in _known:
            _known[weights] = whitened_basis(setup.settings, setup.model, weights, setup.shared)
        return _known[weights]
