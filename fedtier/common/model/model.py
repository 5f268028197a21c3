"""A torch module as a function of its weights."""

import copy
import re
import threading
from collections.abc import Mapping, Sequence
from typing import Self

import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.nn import functional

from fedtier.common.compression.update import Weights
from fedtier.common.errors import InputError
from fedtier.common.model.layout import Layout, check_fit, named, split
from fedtier.common.runtime.hardware import CPU, processor
from fedtier.common.runtime.seeds import Stream, derive, draws
from fedtier.common.task.examples import TaskSpec
from fedtier.common.training.batched.manual_backprop import ManualBackprop


class Model:
    """Takes the module over. Safe to call from several threads; if `random`, inside a `Stream`."""

    def __init__(self, module: nn.Module, spec: TaskSpec, train: Sequence[str] = ("*",), seed: int = 0) -> None:
        self.spec, self.device = spec, processor()
        self.module = module.cpu().float()
        self._local = threading.local()
        with Stream(derive(seed, "lazy layers")):
            self._check_outputs()
        self.layout = Layout.of(self.module, train)
        self.module.requires_grad_(False)
        self._resident = self.module if self.device == CPU else copy.deepcopy(self.module).to(self.device)
        self.manual_backprop = ManualBackprop.of(self.module, spec.shape, self.layout)
        self.initial = self.layout.weights(self.module.state_dict())
        self.random_when_scoring = self._draws(training=False)
        self.random = self._draws(training=True) or self.random_when_scoring

    def on_cpu(self) -> Self:
        """The same model with the same weights, computed on the CPU."""
        twin = copy.copy(self)
        twin.device, twin._resident, twin._local = CPU, self.module, threading.local()
        return twin

    def _draws(self, training: bool) -> bool:
        @torch.enable_grad()
        def trial() -> None:
            tensors = self.tensors(self.initial)
            leaves = self.leaves(tensors) if training and not self.manual_backprop else []
            outputs = self.forward(tensors, self.probe(), training)
            if leaves:
                torch.autograd.grad(outputs.sum(), leaves, allow_unused=True)

        try:
            return draws(trial)
        except Exception as error:
            raise InputError(
                f"the model cannot be copied and called with other weights{' in training mode' * training}: "
                f"{error!r:.400}. Give a plain torch.nn.Module that returns one tensor."
            ) from error

    def probe(self, rows: int = 2) -> Tensor:
        """Inputs to try the model on."""
        return self.inputs(torch.zeros(rows, *self.spec.shape, dtype=self.spec.dtype))

    def structure(self) -> str:
        """The layers, as the module prints them."""
        return re.sub(r"0x[0-9a-f]+", "", repr(self.module))

    def _check_outputs(self) -> None:
        probe = self.probe().cpu()
        try:
            with torch.no_grad():
                outputs = self.module.eval()(probe)
        except Exception as error:
            raise InputError(
                f"the model fails on a batch of shape {tuple(probe.shape)}: {error!r}. "
                f"It must accept inputs of shape {self.spec.shape}."
            ) from error
        shape = tuple(outputs.shape) if isinstance(outputs, Tensor) else type(outputs).__name__
        if shape != (2, self.spec.outputs) and (self.spec.classes or shape != (2,)):
            raise InputError(f"the model gives {shape} for 2 rows. It must give a tensor of (2, {self.spec.outputs}).")

    def tensors(self, weights: Weights) -> dict[str, Tensor]:
        """By name, as `forward` takes them. They are copies, for a module may write to its own weights."""
        layout = self.layout
        parts = split(layout.parameters, weights.parameters) + split(layout.buffers, weights.buffers)
        return named(layout.parameters + layout.buffers, [part.to(self.device, copy=True) for part in parts])

    def leaves(self, tensors: Mapping[str, Tensor]) -> list[Tensor]:
        """The trained ones, tied ones once. From now on autograd follows them."""
        return [tensors[slot.names[0]].requires_grad_() for slot in self.layout.parameters]

    def inputs(self, x: Tensor) -> Tensor:
        return self.spec.inputs(x.to(self.device))

    def forward(self, tensors: dict[str, Tensor], inputs: Tensor, training: bool = False) -> Tensor:
        """Outputs of shape (rows, outputs), with all on `device`. Training updates the buffers in `tensors`."""
        module = self._own_copy()
        if module.training != training:
            module.train(training)
        outputs: Tensor = functional_call(module, tensors, (inputs,), tie_weights=False)
        return outputs.reshape(len(inputs), self.spec.outputs).float()

    def _own_copy(self) -> nn.Module:
        """A call swaps tensors into the module, so each thread has its own. The copies share their storage."""
        if not hasattr(self._local, "module"):
            shared = {id(tensor): tensor for tensor in self._resident.state_dict(keep_vars=True).values()}
            self._local.module = copy.deepcopy(self._resident, shared)
        module: nn.Module = self._local.module
        return module

    def losses(self, outputs: Tensor, y: Tensor) -> Tensor:
        """Each row's cross-entropy or squared error. `outputs` is (rows, outputs) or (models, outputs, rows)."""
        if self.spec.classes:
            return functional.cross_entropy(outputs, y.expand_as(outputs[:, 0]), reduction="none")
        return (outputs[:, 0] - y).square()

    def loss_gradient(self, outputs: Tensor, y: Tensor) -> Tensor:
        """The derivative of `losses` by `outputs`, which is (models, outputs, rows)."""
        y = y.expand(len(outputs), -1).unsqueeze(1)
        if self.spec.classes:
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
