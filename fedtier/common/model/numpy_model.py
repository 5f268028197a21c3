"""A built-in model that computes with NumPy alone, as a deployed device and a loaded model do."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Self, cast

import numpy as np

from fedtier.common.compression.update import Weights
from fedtier.common.model.abstract import AbstractModel, Footprint
from fedtier.common.model.layout import Layout, check_fit
from fedtier.common.model.manual_backprop import ManualBackprop
from fedtier.common.model.networks.built_in import Named, built_in
from fedtier.common.model.networks.network import Network
from fedtier.common.model.traits import FIXED
from fedtier.common.runtime.arrays import Array, to_numpy
from fedtier.common.runtime.hardware import CPU
from fedtier.common.task.anomaly import Anomaly
from fedtier.common.task.examples import Examples, Indices, RowsOf, Windows
from fedtier.common.task.spec import TaskSpec
from fedtier.common.task.supervised import built_in_task
from fedtier.common.training.batched.stepping import train_together

if TYPE_CHECKING:
    from fedtier.common.training.job import Job, Trained


class NumPyModel(AbstractModel):
    """It has the layout and the initial weights of the `Model` of the same architecture, bit for bit."""

    manual_backprop: ManualBackprop

    def __init__(
        self, network: Network, arrays: Mapping[str, np.ndarray], spec: TaskSpec, train: Sequence[str] = ("*",)
    ) -> None:
        self.spec, self.device, self.traits = spec, CPU, FIXED
        self.supervised = None if spec.anomaly else built_in_task(spec)
        self.task = self.supervised or Anomaly()
        self.layout = Layout.of_arrays(arrays, train)
        self.initial = self.layout.idle_weights(arrays)
        self._frozen = {slot.names[0]: arrays[slot.names[0]].copy() for slot in self.layout.frozen}
        self.passes = self.manual_backprop = ManualBackprop(self, network)

    @classmethod
    def built(cls, architecture: Named, spec: TaskSpec, seed: int, train: Sequence[str] = ("*",)) -> Self:
        return cls(*built_in(architecture, spec, seed), spec, train)

    @classmethod
    def saved(cls, architecture: Named, spec: TaskSpec, arrays: Mapping[str, np.ndarray]) -> Self:
        """With these weights as `initial`. Raises MalformedError unless they fit."""
        network, expected = built_in(architecture, spec, 0)
        check_fit(Layout.of_arrays(expected, ("*",)).parameters, arrays)
        return cls(network, {name: arrays[name] for name in expected}, spec)

    def inputs(self, x: Array) -> Array:
        return self.spec.inputs(to_numpy(x))

    def batch(self, rows: RowsOf[Array], numbers: Indices) -> list[Array]:
        some = cast(Examples[Array] | Windows[Array], rows).take(numbers)
        return [self.inputs(some.x), some.y]

    def frozen(self) -> dict[str, Array]:
        return dict(self._frozen)

    def load_frozen(self, tensors: Mapping[str, Array]) -> None:
        check_fit(self.layout.frozen, tensors)
        for name, array in self._frozen.items():
            array[...] = to_numpy(tensors[name])

    def state_dict(self, weights: Weights, *, copy: bool = True) -> dict[str, Array]:
        arrays = self._frozen | self.layout.tensors(weights)
        return {name: np.array(arrays[name], copy=copy or None, order="C") for name in self.layout.names}

    def measure(self) -> Footprint:
        return Footprint(False, self.manual_backprop.activations())

    def train_alone(self, job: "Job") -> "Trained":
        """NumPy has no bfloat16, so a job that asks for it trains in float32."""
        return train_together([job])[0]
