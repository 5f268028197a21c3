"""A working copy of a module, which one thread at a time loads weights into, and then trains or scores."""

import copy
import weakref
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from fedtier.common.compression.update import Weights
from fedtier.common.model.layout import Layout, Slot, split
from fedtier.common.runtime import dropout, onednn
from fedtier.common.runtime.arrays import empty
from fedtier.common.runtime.heap import trim_heap
from fedtier.common.storage.spill import evict, in_blocks


def has_statistics(module: nn.Module) -> bool:
    return bool(getattr(module, "track_running_stats", False))


def frozen_statistics(module: nn.Module, layout: Layout) -> Iterator[str]:
    """The normalisation layers that stay in `eval()` while the rest trains.

    A whole model often arrives in `eval()`, so a layer counts only if it is frozen too, or if it was singled out.
    """
    trained = {name for slot in layout.parameters for name in slot.names}
    for name, layer in module.named_modules():
        if has_statistics(layer) and not layer.training:
            own = {f"{name}.{key}" for key, _ in layer.named_parameters(recurse=False)}
            if (own and not own & trained) or module.get_submodule(name.rpartition(".")[0]).training:
                yield name


def _gradient_in_same_order(layer: nn.Module, _: object, output: object) -> None:
    """A gradient that comes back through `flatten` has its channels first. Pooling would then reorder all it makes."""
    form = torch.channels_last
    if not isinstance(output, Tensor) or torch._C._are_functorch_transforms_active():
        return
    if output.requires_grad and output.is_contiguous(memory_format=form):
        output.register_hook(lambda error: None if error is None else error.contiguous(memory_format=form))  # type: ignore[no-untyped-call]


@dataclass(frozen=True)
class _SharedCopy:
    source: tuple[Weights, Layout]  # held so that no other objects get their ids
    parameters: list[Tensor]


_shared_copies = weakref.WeakValueDictionary[tuple[int, int], _SharedCopy]()  # by those ids


class Replica:
    """It has its own trained parameters and buffers. The frozen parameters, often most of a model, are shared."""

    def __init__(
        self, original: nn.Module, layout: Layout, *, channels_last: bool = False, blank: bool = False
    ) -> None:
        """A `blank` one has no values until `load`. It does not read the original's, which may be on disk."""
        made = {id(p): p for p in original.parameters() if not p.requires_grad}
        if blank:
            trained = (p for p in original.parameters() if p.requires_grad and type(p) is nn.Parameter)
            made |= {id(p): nn.Parameter(torch.empty_like(p)) for p in trained}
        self.module, self._layout = copy.deepcopy(original, made), layout
        evict()
        self._shared: _SharedCopy | None = None
        self.parameters = [self.module.get_parameter(slot.names[0]) for slot in layout.parameters]
        self._buffers = [self._place(slot) for slot in layout.buffers]
        self._in_eval = [self.module.get_submodule(name) for name in frozen_statistics(original, layout)]
        self._training: bool | None = None
        for layer in self.module.modules():
            if isinstance(layer, nn.RNNBase):
                layer.flatten_parameters()  # cuDNN wants them in one block, which copying has undone
            elif channels_last and type(layer) is nn.Conv2d and layer.weight.requires_grad:
                layer.weight.data = layer.weight.data.to(memory_format=torch.channels_last)
            elif channels_last and type(layer) is nn.MaxPool2d:
                layer.register_forward_hook(_gradient_in_same_order)
        onednn.speed_up(self.module)
        dropout.speed_up(self.module)

    def _place(self, slot: Slot) -> tuple[nn.Module, str]:
        owner, _, name = slot.names[0].rpartition(".")
        return self.module.get_submodule(owner), name

    @property
    def buffers(self) -> list[Tensor]:
        """Looked up each time, because a module may replace its buffers."""
        return [getattr(owner, name) for owner, name in self._buffers]

    def release(self) -> None:
        """Free its parameters now. A module that refers to itself would keep them until a garbage collection."""
        for parameter in self.parameters:
            parameter.data, parameter.grad = parameter.new_empty(0), None
        self._shared = None
        if self._layout.spills:
            trim_heap()

    def set_mode(self, training: bool) -> None:
        if training != self._training:
            self.module.train(training)
            for layer in self._in_eval:
                layer.eval()
            self._training = training

    @torch.no_grad()
    def load(self, weights: Weights) -> None:
        layout, device = self._layout, self.parameters[0].device
        parts = split(layout.parameters, weights.parameters.to(device))
        if layout.spills:  # the weights may be on disk, and need not be in memory all at once
            trim_heap()  # of the weights before these
            for parameter, part in zip(self.parameters, parts, strict=True):
                for place, values in in_blocks(parameter, part):
                    place.copy_(values)
                evict()
        else:
            torch._foreach_copy_(list[Tensor](self.parameters), parts)
        self._load_buffers(weights)

    def _load_buffers(self, weights: Weights) -> None:
        if slots := self._layout.buffers:
            torch._foreach_copy_(self.buffers, split(slots, weights.buffers.to(self.parameters[0].device)))

    @torch.no_grad()
    def share(self, weights: Weights) -> None:
        """As `load`, for scoring only: replicas with the same weights use one copy of the parameters."""
        if shared := _shared_copies.get(key := (id(weights), id(self._layout))):
            for parameter, data in zip(self.parameters, shared.parameters, strict=True):
                parameter.data = data
            self._load_buffers(weights)
        else:
            self.load(weights)
            shared = _shared_copies[key] = _SharedCopy((weights, self._layout), [p.data for p in self.parameters])
        self._shared = shared

    @torch.no_grad()
    def weights(self) -> Weights:
        if self._layout.spills:
            trim_heap()  # of the gradients
        buffers = [buffer.reshape(-1).double() for buffer in self.buffers]
        parameters = empty(self._layout.size, self._layout.blank)
        places = [parameters[slot.span].view(slot.shape) for slot in self._layout.parameters]
        torch._foreach_copy_(places, list[Tensor](self.parameters))
        return Weights(parameters, torch.cat(buffers).cpu() if buffers else torch.empty(0, dtype=torch.float64))
