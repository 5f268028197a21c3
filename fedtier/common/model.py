"""A torch module as a function of its weights."""

import copy
import functools
import re
import threading
import warnings
from collections.abc import Mapping, Sequence
from contextlib import nullcontext

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.func import functional_call, vmap
from torch.nn import functional

from fedtier.common.errors import InputError
from fedtier.common.examples import Task
from fedtier.common.hardware import CPU, memory_budget, processor
from fedtier.common.layout import Layout, check_fit, named, split
from fedtier.common.plain import Plain
from fedtier.common.seeds import Stream, derive, draws
from fedtier.common.threads import each
from fedtier.common.update import Weights

SCORING_VALUES = 1 << 20  # activations per forward pass when scoring on the CPU, which keeps them in its cache
CHUNK_VALUES = 1 << 21  # weights and activations of the jobs that step together on the CPU, for the same reason
CHUNK_JOBS = 64
LIGHT_VALUES = 1 << 16
ROWS = 16  # a forward pass takes a multiple of this, which suits the products
COPIES = 5  # of its weights that a job can hold: received, current, gradient, velocity and result


class Model:
    """Takes the module over. Safe to call from several threads; if `random`, inside a `Stream`."""

    def __init__(self, module: nn.Module, task: Task, train: Sequence[str] = ("*",), seed: int = 0) -> None:
        self.task, self.device = task, processor()
        self.module = module.cpu().float()
        self._local = threading.local()
        self._probe = task.inputs(torch.zeros(2, *task.shape, dtype=task.dtype))
        with Stream(derive(seed, "lazy layers")):
            self._check_outputs()
        self.layout = Layout.of(self.module, train)
        self.module.requires_grad_(False)
        self._resident = self.module if self.device == CPU else copy.deepcopy(self.module).to(self.device)
        self._probe = self._probe.to(self.device)
        self.plain = Plain.of(self.module, task.shape, self.layout)
        self.initial = self.layout.weights(self.module.state_dict())
        self._random_when_scoring = self._draws(training=False)
        self.random = self._draws(training=True) or self._random_when_scoring

    def _draws(self, training: bool) -> bool:
        try:
            return draws(lambda: self.forward(self.tensors(self.initial), self._probe, training))
        except Exception as error:
            raise InputError(
                f"the model cannot be copied and called with other weights{' in training mode' * training}: {error!r}. "
                "Give a plain torch.nn.Module that returns one tensor."
            ) from error

    def structure(self) -> str:
        """The layers, as the module prints them."""
        return re.sub(r"0x[0-9a-f]+", "", repr(self.module))

    def _check_outputs(self) -> None:
        try:
            with torch.no_grad():
                outputs = self.module.eval()(self._probe)
        except Exception as error:
            raise InputError(
                f"the model fails on a batch of shape {tuple(self._probe.shape)}: {error!r}. "
                f"It must accept inputs of shape {self.task.shape}."
            ) from error
        shape = tuple(outputs.shape) if isinstance(outputs, Tensor) else type(outputs).__name__
        if shape != (2, self.task.outputs) and (self.task.classes or shape != (2,)):
            raise InputError(f"the model gives {shape} for 2 rows. It must give a tensor of (2, {self.task.outputs}).")

    @functools.cached_property
    def mappable(self) -> bool:
        """Whether many devices can step at once. Padded batches would spoil BatchNorm's statistics."""
        if self.plain:
            return True
        if self.random or self.layout.buffers or any("BatchNorm" in type(m).__name__ for m in self.module.modules()):
            return False
        stacked = {name: tensor[None] for name, tensor in self.tensors(self.initial).items()}
        try:
            with warnings.catch_warnings(record=True, action="always") as said:
                for training in (True, False):
                    vmap(self.forward)(stacked, self._probe[None], training=training)
        except RuntimeError:
            return False
        return not any("batching rule" in str(warning.message) for warning in said)  # then vmap only loops

    @functools.cached_property
    def activations(self) -> int:
        """Values per row that a pass keeps for its way back."""

        def kept(inputs: Tensor) -> int:
            sizes: list[int] = []
            tensors = self.tensors(self.initial)
            tensors |= {
                slot.names[0]: tensors[slot.names[0]].detach().requires_grad_() for slot in self.layout.parameters
            }
            with (
                Stream(0),
                torch.enable_grad(),
                saved_tensors_hooks(lambda t: sizes.append(t.numel()), lambda _: inputs),
            ):
                self.forward(tensors, inputs, training=True)
            return sum(sizes)

        return max(self._probe[0].numel(), (kept(torch.cat([self._probe] * 2)) - kept(self._probe)) // 2)

    @property
    def light(self) -> bool:
        """Whether Python, not arithmetic, takes most of one job's time. Threads then only get in each other's way."""
        return self.layout.size + 32 * self.activations < LIGHT_VALUES

    def together(self, rows: int) -> int:
        """How many sets of weights go through one pass, each with so many rows. 1: one at a time is the better way.

        It follows from the model alone. A choice by the clock would change the sums from one run to the next.
        """
        if not self.mappable:
            return 1
        activations = rows * self.activations
        fit = memory_budget(self.device) // (4 * (COPIES * self.layout.size + 2 * activations))
        if self.device != CPU:
            return max(1, fit)
        if not self.plain and any(isinstance(m, nn.modules.conv._ConvNd) for m in self.module.modules()):
            return 1  # mapped, they become grouped convolutions, which are slow on a CPU
        count = min(fit, CHUNK_JOBS, CHUNK_VALUES // (self.layout.size + activations))
        return count if count >= (2 if self.plain else 4) else 1  # vmap has a cost of its own to earn back

    def tensors(self, weights: Weights) -> dict[str, Tensor]:
        """By name, as `forward` takes them."""
        return self.layout.tensors(Weights(weights.parameters.to(self.device), weights.buffers.to(self.device)))

    def inputs(self, x: Tensor) -> Tensor:
        return self.task.inputs(x.to(self.device))

    def forward(self, tensors: dict[str, Tensor], inputs: Tensor, training: bool = False) -> Tensor:
        """Outputs of shape (rows, outputs), with all on `device`. Training updates the buffers in `tensors`."""
        module = self._own_copy()
        if module.training != training:
            module.train(training)
        outputs: Tensor = functional_call(module, tensors, (inputs,), tie_weights=False)
        return outputs.reshape(len(inputs), self.task.outputs)

    def _own_copy(self) -> nn.Module:
        """A call swaps tensors into the module, so each thread has its own. The copies share their storage."""
        if not hasattr(self._local, "module"):
            shared = {id(tensor): tensor for tensor in self._resident.state_dict(keep_vars=True).values()}
            self._local.module = copy.deepcopy(self._resident, shared)
        module: nn.Module = self._local.module
        return module

    def outputs(self, weights: Weights, x: Tensor) -> Tensor:
        """(rows, outputs), on the CPU."""
        return self.outputs_of_each([weights], x)[0].T

    def outputs_of_each(self, models: Sequence[Weights], x: Tensor) -> Tensor:
        """(models, outputs, rows), on the CPU. Several must be few enough to go `together`."""
        values = SCORING_VALUES if self.device == CPU else memory_budget(self.device) // 8
        parts = torch.split(x, ROWS * max(1, values // (ROWS * len(models) * self.activations)))
        stacked = torch.stack([one.parameters for one in models]) if len(models) > 1 else models[0].parameters[None]
        weights = split(self.layout.parameters, stacked.to(self.device))

        @torch.no_grad()
        def outputs(part: Tensor) -> Tensor:
            inputs = self.inputs(part)
            if self.plain:
                return self.plain.forward(weights, inputs.movedim(0, -1).expand(len(models), *[-1] * x.dim()))[
                    -1
                ].outputs
            if len(models) > 1:
                mapped: Tensor = vmap(self.forward, (0, None))(named(self.layout.parameters, weights), inputs)
                return mapped.mT
            buffers = split(self.layout.buffers, models[0].buffers.to(self.device, copy=True))
            tensors = named(self.layout.parameters + self.layout.buffers, [w[0] for w in weights] + buffers)
            with Stream(0) if self._random_when_scoring else nullcontext():
                return self.forward(tensors, inputs).T[None]

        return torch.cat(each(outputs, parts, in_turn=self.device != CPU), 2).cpu()

    def losses(self, outputs: Tensor, y: Tensor) -> Tensor:
        """Each row's cross-entropy or squared error. `outputs` is (rows, outputs) or (models, outputs, rows)."""
        if self.task.classes:
            return functional.cross_entropy(outputs, y.expand_as(outputs[:, 0]), reduction="none")
        return (outputs[:, 0] - y).square()

    def slopes(self, outputs: Tensor, y: Tensor) -> Tensor:
        """The derivative of `losses` by `outputs`, which is (models, outputs, rows)."""
        y = y.expand(len(outputs), -1).unsqueeze(1)
        if self.task.classes:
            return outputs.softmax(1).scatter_add_(1, y, outputs.new_full(y.shape, -1.0))
        return 2 * (outputs - y)

    def frozen(self) -> dict[str, Tensor]:
        state = self.module.state_dict()
        return named(self.layout.frozen, [state[slot.names[0]] for slot in self.layout.frozen])

    def load_frozen(self, tensors: Mapping[str, Tensor]) -> None:
        check_fit(self.layout.frozen, tensors)
        for module in {self.module, self._resident}:
            module.load_state_dict(tensors, strict=False)

    def state_dict(self, weights: Weights) -> dict[str, Tensor]:
        """What `load_state_dict` takes, in the module's order. Tied weights appear under each name, as copies."""
        tensors = self.frozen() | self.layout.tensors(weights)
        return {name: tensors[name].clone(memory_format=torch.contiguous_format) for name in self.module.state_dict()}
