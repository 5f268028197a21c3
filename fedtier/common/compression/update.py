"""Weights, the updates that move them, and their mean. One update type serves both hops."""

from collections.abc import Sequence
from dataclasses import dataclass

from fedtier.common.runtime.arrays import Array, all_finite, copied, empty, is_numpy, like, namespace, to_numpy
from fedtier.common.runtime.hardware import CPU, Processor, crowded, is_cpu
from fedtier.common.runtime.kernels import kernels
from fedtier.common.storage.spill import in_blocks


@dataclass(frozen=True, eq=False)
class Weights:
    """What training changes. The arrays are shared freely, so nothing writes to them."""

    parameters: Array  # float32, on the model's device: the trained parameters end to end, tied ones once
    buffers: Array  # float64, on the CPU, which holds BatchNorm's statistics and integer counters exactly


@dataclass(frozen=True)
class Update:
    """A change of the parameters, and the buffers that go with it (as they are, not as a change)."""

    values: Array  # float32
    positions: Array | None  # int64, each once; None when `values` is dense
    buffers: Array

    def add_to(self, parameters: Array, scale: float = 1.0) -> Array:
        """In place, without making a sparse update dense."""
        if self.positions is None:
            for total, values in in_blocks(parameters, self.values):
                kernels(total).add_scaled(total, like(values, total), scale)
        else:
            kernels(parameters).add_at(
                parameters, like(self.positions, parameters), like(self.values, parameters), scale
            )
        return parameters

    def placed(self, device: Processor) -> "Update":
        """On that device, unless it is crowded: a round may have more updates than a GPU can hold."""
        if is_numpy(self.values):
            return self
        device = CPU if crowded(device) else device
        positions = None if self.positions is None else self.positions.to(device)
        return Update(self.values.to(device), positions, self.buffers)

    def scaled(self, factor: float) -> "Update":
        return self if factor == 1 else Update(self.values * factor, self.positions, self.buffers)


def difference(new: Weights, old: Weights) -> Update:
    change = empty(len(new.parameters), new.parameters)
    for after, before, out in in_blocks(new.parameters, old.parameters, change):
        namespace(out).subtract(after, before, out=out)
    return Update(change, None, new.buffers)


def sparse(update: Update) -> Update:
    """A dense update without its exact zeros."""
    positions = namespace(update.values).nonzero(update.values)[0]
    return Update(update.values[positions], positions, update.buffers)


def applied(weights: Weights, update: Update) -> Weights:
    return Weights(update.add_to(copied(weights.parameters)), update.buffers)


def mean(base: Weights, updates: Sequence[Update], shares: Sequence[float] | None = None) -> Update:
    """The weighted mean of updates to `base`, summed in the order given."""
    shares = shares or [1.0] * len(updates)
    total, xp = sum(shares), namespace(base.parameters)
    values, buffers = empty(len(base.parameters), base.parameters), xp.zeros_like(base.buffers)
    values[...] = 0
    for update, share in zip(updates, shares, strict=True):
        update.add_to(values, share / total)
        kernels(buffers).add_scaled(buffers, update.buffers, share / total)
    return Update(values, None, buffers)


def finite(*tensors: Array) -> bool:
    return all(all_finite(to_numpy(t)) if is_cpu(t.device) else t.isfinite().all().item() for t in tensors)
