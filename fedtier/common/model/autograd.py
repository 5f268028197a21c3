"""Rows through any PyTorch module."""

import functools
import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.func import vmap
from torch.nn import functional

from fedtier.common.compression.update import Weights
from fedtier.common.errors import InputError
from fedtier.common.model.abstract import Footprint, LayerInputs, Part, Passes
from fedtier.common.model.autograd_rows import row_gradients
from fedtier.common.model.layout import named, split
from fedtier.common.model.metrics import read_for_scoring, scoring_batches
from fedtier.common.model.networks.network import Gradient
from fedtier.common.model.outputs import split_sets
from fedtier.common.model.replica import Replica
from fedtier.common.model.samples import images_apart, sampled
from fedtier.common.runtime import dropout
from fedtier.common.runtime.arrays import like
from fedtier.common.runtime.hardware import is_cpu, moved_to
from fedtier.common.runtime.seeds import Stream, draws
from fedtier.common.runtime.threads import each, in_groups
from fedtier.common.task.anomaly import anomaly_scores
from fedtier.common.task.examples import Indices, Rows, in_batches
from fedtier.common.training.batched.grouping import CHUNK_VALUES

if TYPE_CHECKING:
    from fedtier.common.model.model import Model

T = TypeVar("T")


class _Mapped:
    """The trace of a supervised module under `vmap`."""

    def __init__(self, model: "Model", weights: Sequence[Tensor], inputs: Tensor) -> None:
        self._leaves = [weight.detach().requires_grad_() for weight in weights]
        with torch.enable_grad():
            self._outputs = vmap(model.forward)(named(model.layout.parameters, self._leaves), inputs, training=True)
        self.outputs = self._outputs.detach().mT

    def gradients(self, error: Tensor) -> list[Gradient]:
        with torch.enable_grad():  # handing `error` to autograd itself would import SymPy, which takes half a second
            total = self._outputs.flatten() @ error.mT.flatten()
        return list(map(Gradient, torch.autograd.grad(total, self._leaves, materialize_grads=True)))


class Autograd(Passes):
    def __init__(self, model: "Model") -> None:
        self._model = model

    def fill(self, sets: Sequence[Weights], parts: Sequence[Part]) -> None:
        model = self._model
        if len(sets) == 1:
            in_groups(lambda some: self._one_by_one(sets[0], some), parts)
            return
        tensors = named(model.layout.parameters, split_sets(model, sets))

        @torch.no_grad()
        def together(part: Part) -> None:
            part[1].copy_(vmap(model.forward, (0, None))(tensors, model.inputs(part[0]).clone()).mT)

        each(together, parts)

    @torch.no_grad()
    def _one_by_one(self, weights: Weights, parts: Sequence[Part]) -> list[None]:
        model = self._model
        with model.replica(weights, training=False) as replica:
            for x, found in parts:
                with Stream(0) if model.traits.random_when_scoring else nullcontext():
                    inputs = model.inputs(x).clone()  # the rows are shared, and it may work in place
                    outputs = anomaly_scores(replica.module, inputs) if model.spec.anomaly else replica.module(inputs)
                found.copy_(outputs.reshape(len(x), model.spec.outputs).T)
        return []

    def trace(self, weights: Sequence[Tensor], inputs: Tensor) -> _Mapped:
        return _Mapped(self._model, weights, inputs)

    @torch.no_grad()
    def _over(self, weights: Weights, batches: Sequence[Indices], work: Callable[[nn.Module, Indices], T]) -> list[T]:
        """`work` on each batch, given the module with these weights and in `eval()`."""
        drawing = Stream(0) if self._model.traits.random_when_scoring else nullcontext()
        with self._model.replica(weights, training=False) as replica, drawing:
            return [work(replica.module, numbers) for numbers in batches]

    def row_metrics(self, weights: Weights, rows: Rows) -> dict[str, Tensor]:
        model = self._model

        def score(module: nn.Module, numbers: Indices) -> dict[str, Tensor]:
            return model.row_metrics(module, read_for_scoring(model, rows, numbers), len(numbers))

        found = in_groups(lambda some: self._over(weights, some, score), scoring_batches(model, rows))
        if odd := sorted({name for batch in found for name in batch.keys() ^ found[0].keys()}):
            raise InputError(
                f"{type(model.task).__name__}.metrics gives {odd[0]!r} for some batches only. "
                "Give the same names for all."
            )
        return {name: torch.cat([batch[name].cpu() for batch in found]) for name in found[0]}

    def anomalies(self, weights: Weights, rows: Rows) -> Tensor:
        """The score of an autoencoder is its loss."""
        return self.row_metrics(weights, rows)["loss"].expand(2, -1)

    def row_gradients(self, weights: Weights, rows: Rows) -> Iterator[list[Gradient]]:
        return row_gradients(self._model, weights, rows)

    def losses_on(self, rows: Rows) -> Callable[[Weights], Tensor]:
        model = self._model

        @functools.cache
        def kept() -> dict[int, Any]:
            """By their first row. Those of a table with codes would take too much room, and are made anew each time."""
            if model.spec.coding and len(rows) > model.spec.block_rows:
                return {}
            return {numbers[0]: read_for_scoring(model, rows, numbers) for numbers in scoring_batches(model, rows)}

        def losses(weights: Weights) -> Tensor:
            batches = kept()

            def score(module: nn.Module, numbers: Indices) -> Tensor:
                if not batches:
                    return model.row_losses(module, read_for_scoring(model, rows, numbers), len(numbers))
                return model.row_losses(module, moved_to(batches[numbers[0]], model.device, copy=True), len(numbers))

            return torch.cat(self._over(weights, scoring_batches(model, rows), score)).cpu()

        return losses

    @torch.no_grad()
    def layer_inputs(self, weights: Weights, rows: Rows, most: int) -> list[LayerInputs]:
        model, seen = self._model, dict[nn.Module, list[Tensor]]()
        batches = in_batches(rows, len(rows)) if model.supervised else scoring_batches(model, rows)

        def note(layer: nn.Module, arguments: tuple[Tensor, ...]) -> None:
            if arguments and (x := arguments[0]).layout == torch.strided and not x.is_nested and x.numel():
                seen.setdefault(layer, []).append(_samples(layer, x, math.ceil(most / len(batches))).clone())

        with model.replica(weights, training=False) as replica:
            places = {id(parameter): place for place, parameter in enumerate(replica.parameters)}
            layers = {id(m.weight): m for m in replica.module.modules() if _suits(m) and id(m.weight) in places}
            hooks = [layer.register_forward_pre_hook(note) for layer in layers.values()]
            try:
                for numbers in batches:
                    batch = read_for_scoring(model, rows, numbers)
                    with Stream(0) if model.traits.random_when_scoring else nullcontext():
                        model.row_losses(replica.module, batch, len(numbers))
            finally:
                for hook in hooks:
                    hook.remove()
        return [LayerInputs(places[id(m.weight)], places.get(id(m.bias)), torch.cat(x)) for m, x in seen.items()]


def _suits(layer: nn.Module) -> bool:
    """Not a subclass with a forward pass of its own, which may do anything with its inputs."""
    usual = type(layer).forward in (nn.Linear.forward, nn.Conv1d.forward, nn.Conv2d.forward)
    return usual and getattr(layer, "groups", 1) == 1


def _samples(layer: nn.Module, x: Tensor, most: int) -> Tensor:
    if isinstance(layer, nn.Conv1d | nn.Conv2d):
        kernel = layer.kernel_size
        x = x.reshape(-1, *x.shape[-1 - len(kernel) :])
        same = tuple(size // 2 * gap for size, gap in zip(kernel, layer.dilation, strict=True))
        padding = same if isinstance(layer.padding, str) else layer.padding
        x = x[:: images_apart(len(x), x[0].numel() * math.prod(kernel))]
        shape = [kernel, layer.dilation, padding, layer.stride]
        if len(kernel) == 1:  # as an image of one line
            x, shape = x.unsqueeze(2), [(height, *sizes) for height, sizes in zip((1, 1, 0, 1), shape, strict=True)]
        x = functional.unfold(x, *shape).mT
    x = x.reshape(-1, x.shape[-1])
    return (x if len(x) <= most else x[like(sampled(len(x), most), x)]).float()


def suits_channels_last(model: "Model") -> bool:
    """Whether convolutions may keep their channels last, which spares a CPU their reordering in every layer.

    `view` may then fail in a task's own optimiser or in the module. A trial shows the latter, unless the module draws
    for more than its dropout layers: it may then take a branch at random.
    """
    convolves = any(type(layer) is nn.Conv2d and layer.weight.requires_grad for layer in model.module.modules())
    if not (convolves and model.supervised and is_cpu(model.device)) or model.manual_backprop:
        return False
    replica = Replica(model.module, model.layout, channels_last=True)

    @torch.enable_grad()
    def trial() -> None:
        with dropout.seeded(0):
            for training in (False, True):
                replica.set_mode(training)
                outputs = replica.module(model.probe())
        outputs.sum().backward()

    try:
        return not draws(trial)
    except Exception:  # whatever it is, the usual order has been seen to work
        return False


def footprint_of(model: "Model") -> Footprint:
    convolves = any(isinstance(layer, nn.modules.conv._ConvNd) for layer in model.module.modules())
    return Footprint(model.manual_backprop is not None or _mappable(model), _activations(model), convolves)


def _mappable(model: "Model") -> bool:
    if model.traits.random or model.layout.buffers or model.has_batch_norm:
        return False  # padded batches would spoil BatchNorm's statistics
    if is_cpu(model.device) and model.layout.size > CHUNK_VALUES:
        return False  # no two would go together, and the trial takes several copies
    leaves = [part.clone().requires_grad_() for part in split(model.layout.parameters, model.initial.parameters)]
    tensors = named(model.layout.parameters, leaves)
    try:
        with warnings.catch_warnings(record=True, action="always") as said:
            with torch.enable_grad():  # in training each job has its own rows
                pair = {name: torch.stack([tensor] * 2) for name, tensor in tensors.items()}
                outputs = vmap(model.forward)(pair, torch.stack([model.probe()] * 2), training=True)
                torch.autograd.grad(outputs.sum(), leaves, allow_unused=True)
            with torch.no_grad():  # in scoring all have the same
                vmap(model.forward, (0, None))({name: both.detach() for name, both in pair.items()}, model.probe())
    except Exception:  # whatever it is, one at a time has been seen to work
        return False
    return not any("batching rule" in str(warning.message) for warning in said)  # then vmap only loops


def _activations(model: "Model") -> int:
    def kept(inputs: Tensor) -> int:
        sizes: list[int] = []
        counting = saved_tensors_hooks(lambda t: sizes.append(t.numel()), lambda _: inputs)
        with model.replica(model.initial, training=True) as replica, torch.enable_grad(), counting:
            replica.module(inputs)
        return sum(sizes)

    return max(model.probe(1).numel(), (kept(model.probe(4)) - kept(model.probe(2))) // 2)
