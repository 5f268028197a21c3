"""How a module's named tensors map to the two vectors of `Weights`."""

import fnmatch
import functools
import math
import zlib
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from fedtier.common.compression.codec import WireLayout
from fedtier.common.compression.update import Weights
from fedtier.common.errors import InputError, MalformedError
from fedtier.common.runtime.arrays import (
    Array,
    as_type,
    copied,
    is_tensor,
    like,
    loaded_torch,
    namespace,
    on_cpu,
    type_name,
    zeros,
)
from fedtier.common.runtime.hardware import CPU, Processor, is_cpu
from fedtier.common.storage.spill import Spool, in_blocks, would_spill
from fedtier.common.task.trees import octets

if TYPE_CHECKING:
    from torch import nn


@dataclass(frozen=True)
class Slot:
    """One tensor's place in a vector. Tied weights are one slot with several names."""

    names: tuple[str, ...]
    shape: tuple[int, ...]
    dtype: Any  # of the model's library
    span: slice

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def type_name(self) -> str:
        return type_name(self)


@dataclass(frozen=True)
class Layout:
    parameters: tuple[Slot, ...]
    buffers: tuple[Slot, ...]
    frozen: tuple[Slot, ...]  # these stay in the module
    signature: int  # 32 bits that differ between models with other names, shapes or types
    total: int  # parameters, trained or frozen
    names: tuple[str, ...]  # of all tensors, in the order of the `state_dict`
    blank: Array = field(compare=False)  # no float32 values, in the library and on the device of the parameters

    @classmethod
    def of(cls, module: "nn.Module", train: Sequence[str], constants: Collection[str] = ()) -> Self:
        """Parameters that match no glob of `train`, or need no gradient, are frozen. So are the `constants`."""
        state, parameters = module.state_dict(keep_vars=True), {id(one): one for one in module.parameters()}
        if odd := [name for name, value in state.items() if not is_tensor(value)]:
            raise InputError(f"{odd[0]} in the model's state_dict is no tensor, so it cannot travel. Make it a buffer.")
        known = [name for name, tensor in state.items() if id(tensor) in parameters and tensor.requires_grad]
        # A buffer that holds infinities is a constant, such as an attention mask, and no statistic.
        buffers = {
            name
            for name, t in state.items()
            if id(t) not in parameters and name not in constants and t.isfinite().all()
        }
        return cls._of(state, _matching(train, known), buffers, sum(one.numel() for one in parameters.values()))

    @classmethod
    def of_arrays(cls, parameters: Mapping[str, np.ndarray], train: Sequence[str]) -> Self:
        """As that of a module with these parameters."""
        return cls._of(parameters, _matching(train, list(parameters)), (), sum(x.size for x in parameters.values()))

    @classmethod
    def _of(cls, state: Mapping[str, Array], trained: set[str], buffers: Collection[str], total: int) -> Self:
        ties: dict[int, list[str]] = {}
        for name, tensor in state.items():
            ties.setdefault(id(tensor), []).append(name)
        groups: tuple[list[Slot], list[Slot], list[Slot]] = ([], [], [])
        for names in ties.values():
            tensor, group = (
                state[names[0]],
                groups[0 if trained.intersection(names) else 1 if names[0] in buffers else 2],
            )
            start = length(group)
            group.append(Slot(tuple(names), tensor.shape, tensor.dtype, slice(start, start + math.prod(tensor.shape))))
        described = [[(s.names, tuple(s.shape), f"torch.{s.type_name}") for s in group] for group in groups]
        blank = as_type(zeros(0, state[groups[0][0].names[0]]), "float32")
        parameters, changing, frozen = map(tuple, groups)
        return cls(parameters, changing, frozen, zlib.crc32(repr(described).encode()), total, tuple(state), blank)

    @property
    def device(self) -> Processor:
        return self.blank.device

    def array(self, x: Array) -> Array:
        """In the library and on the device of the parameters."""
        return like(x, self.blank)

    def on_host(self, x: Array) -> Array:
        """In the library of the parameters, and on the CPU."""
        return like(x, self._blank_on_host)

    @functools.cached_property
    def _blank_on_host(self) -> Array:
        return on_cpu(self.blank)

    @functools.cached_property
    def size(self) -> int:
        """Trained parameters."""
        return length(self.parameters)

    @functools.cached_property
    def wire(self) -> WireLayout:
        """As the codec needs it."""
        buffers = tuple((slot.size, np.dtype(slot.type_name)) for slot in self.buffers)
        by_size = sorted(self.parameters, key=lambda slot: slot.size)
        variances = tuple((slot.names[0], slot.span) for slot in self.buffers if slot.names[0].endswith("running_var"))
        return WireLayout(self.signature, self.size, tuple(slot.span for slot in by_size), buffers, variances)

    def tensors(self, weights: Weights) -> dict[str, Array]:
        """By name: views of the parameters, and copies of the buffers in their own types."""
        return named(
            self.parameters + self.buffers,
            split(self.parameters, weights.parameters) + split(self.buffers, copied(weights.buffers)),
        )

    def weights(self, tensors: Mapping[str, Array]) -> Weights:
        xp = namespace(self.blank)
        parameters = join(self.parameters, tensors, xp.float32, self.device)
        return Weights(parameters, join(self.buffers, tensors, xp.float64))

    @property
    def spills(self) -> bool:
        """Whether this is a deployed node, and the parameters are so many that it keeps idle ones on disk."""
        return is_cpu(self.device) and would_spill(4 * self.size)

    def idle_weights(self, tensors: Mapping[str, Array]) -> Weights:
        """As `weights`, for those that are seldom read."""
        if not self.spills:
            return self.weights(tensors)
        spool = Spool(4 * self.size)
        for slot in self.parameters:
            for (block,) in in_blocks(octets(as_type(tensors[slot.names[0]], "float32")).data):
                spool.write(block)
        buffers = join(self.buffers, tensors, namespace(self.blank).float64)
        return Weights(self.array(spool.array().view(np.float32)), buffers)

    def rounded(self, buffers: Array) -> Array:
        """Averaged buffers as their own types hold them: counters are whole again."""
        return join(self.buffers, named(self.buffers, split(self.buffers, buffers)), buffers.dtype)


def _matching(train: Sequence[str], known: Sequence[str]) -> set[str]:
    matches = {glob: [name for name in known if fnmatch.fnmatchcase(name, glob)] for glob in train}
    if idle := [glob for glob, names in matches.items() if not names]:
        choice = f"Choose from {', '.join(known):.400}." if known else "The model has none."
        raise InputError(*(f"client.train: {glob!r} matches no trainable parameter. {choice}" for glob in idle))
    return {name for names in matches.values() for name in names}


def length(slots: Sequence[Slot]) -> int:
    return int(slots[-1].span.stop) if slots else 0


def split(slots: Sequence[Slot], vector: Array) -> list[Array]:
    """A tensor per slot. Leading dimensions of `vector` are kept."""
    tensors = []
    for slot in slots:
        part = vector[..., slot.span].reshape((*vector.shape[:-1], *slot.shape))
        if slot.dtype != vector.dtype:
            part = as_type(part if "float" in slot.type_name else part.round(), slot.type_name)
        tensors.append(part)
    return tensors


def join(slots: Sequence[Slot], tensors: Mapping[str, Array], dtype: Any, device: Processor = CPU) -> Array:
    """In the library of `dtype`."""
    xp = loaded_torch() if str(dtype).startswith("torch.") else np
    vector = xp.empty(length(slots), dtype=dtype, device=device)
    for slot in slots:
        tensor = tensors[slot.names[0]]
        vector[slot.span].reshape(slot.shape)[...] = tensor.detach() if is_tensor(tensor) else tensor
    return vector


def named(slots: Sequence[Slot], tensors: Sequence[Array]) -> dict[str, Array]:
    return {name: tensor for slot, tensor in zip(slots, tensors, strict=True) for name in slot.names}


def check_fit(slots: Sequence[Slot], tensors: Mapping[str, Array]) -> None:
    """Refuse tensors with a wrong name, shape or type."""
    expected = {name: slot for slot in slots for name in slot.names}
    if odd := sorted(expected.keys() ^ tensors.keys()):
        raise MalformedError(f"tensor {odd[0]!r:.80} is {'missing' if odd[0] in expected else 'unknown'}")
    for name, slot in expected.items():
        if tensors[name].shape != slot.shape:
            raise MalformedError(f"tensor {name!r} has shape {tuple(tensors[name].shape)}, not {tuple(slot.shape)}")
        if type_name(tensors[name]) != slot.type_name:
            raise MalformedError(f"tensor {name!r} has type {tensors[name].dtype}, not {slot.dtype}")
