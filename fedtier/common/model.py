"""A torch module as a function of its weights."""

import copy
import functools
import re
import threading
from collections.abc import Mapping, Sequence
from contextlib import ExitStack

import torch
from torch import Tensor, nn
from torch.func import functional_call, vmap
from torch.nn import functional

from fedtier.common.errors import InputError
from fedtier.common.examples import Task
from fedtier.common.layout import Layout, check_fit, named
from fedtier.common.seeds import derive, torch_seeded
from fedtier.common.update import Weights

SCORING_VALUES = 1 << 19  # input values per forward pass when scoring, which bounds its memory
_DRAWING = threading.Lock()


def _is_perceptron(module: nn.Module, task: Task, layout: Layout) -> bool:
    """Whether the module is exactly what `mlp` builds, with every parameter trained and none tied."""
    layers = list(module) if type(module) is nn.Sequential else []
    if layers and type(layers[0]) is nn.Flatten and (layers[0].start_dim, layers[0].end_dim) == (1, -1):
        layers = layers[1:]
    elif len(task.shape) != 1:
        return False
    hooked = any(m._forward_hooks or m._forward_pre_hooks or m._backward_hooks for m in module.modules())
    alternating = [type(layer) for layer in layers] == [nn.Linear, nn.ReLU] * (len(layers) // 2) + [nn.Linear]
    plain = len(layout.parameters) == len(layers) + 1 == len(module.state_dict())
    return alternating and plain and not hooked


class Model:
    """Takes the module over. Safe to call from several threads, unless `random`."""

    def __init__(self, module: nn.Module, task: Task, train: Sequence[str] = ("*",), seed: int = 0) -> None:
        self.task = task
        self.module = module.cpu().float()
        self._local = threading.local()
        self._probe = task.inputs(torch.zeros(2, *task.shape, dtype=task.dtype))
        with torch_seeded(derive(seed, "lazy layers")):
            self._check_outputs()
            self.layout = Layout.of(self.module, train)
            self.module.requires_grad_(False)
            self.perceptron = _is_perceptron(self.module, task, self.layout)
            self.initial = self.layout.weights(self.module.state_dict())
            # Dropout and its kin draw from one generator for the whole process, so such jobs take turns.
            self._random_when_scoring = self._draws(training=False)
            self.random = self._draws(training=True) or self._random_when_scoring

    def _draws(self, training: bool) -> bool:
        before = torch.get_rng_state()
        try:
            self.forward(self.layout.tensors(self.initial), self._probe, training)
        except Exception as error:
            raise InputError(
                f"the model cannot be copied and called with other weights{' in training mode' * training}: {error!r}. "
                "Give a plain torch.nn.Module that returns one tensor."
            ) from error
        return not torch.equal(before, torch.get_rng_state())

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
        if self.perceptron:
            return True
        if self.random or self.layout.buffers or any("BatchNorm" in type(m).__name__ for m in self.module.modules()):
            return False
        stacked = {name: tensor[None] for name, tensor in self.layout.tensors(self.initial).items()}
        try:
            vmap(self.forward)(stacked, self._probe[None], training=True)
        except RuntimeError:
            return False
        return True

    def forward(self, tensors: dict[str, Tensor], inputs: Tensor, training: bool = False) -> Tensor:
        """Outputs of shape (rows, outputs). Training updates the buffers in `tensors`."""
        if self.perceptron:  # swapping tensors into a module costs more than a small model's products
            parts, hidden = list(tensors.values()), inputs.flatten(1)
            for weight, bias in zip(parts[:-2:2], parts[1:-2:2], strict=True):
                hidden = functional.linear(hidden, weight, bias).relu_()
            return functional.linear(hidden, *parts[-2:])
        module = self._own_copy()
        if module.training != training:
            module.train(training)
        outputs: Tensor = functional_call(module, tensors, (inputs,), tie_weights=False)
        return outputs.reshape(len(inputs), self.task.outputs)

    def _own_copy(self) -> nn.Module:
        """A call swaps tensors into the module, so each thread has its own. The copies share their storage."""
        if not hasattr(self._local, "module"):
            shared = {id(tensor): tensor for tensor in self.module.state_dict(keep_vars=True).values()}
            self._local.module = copy.deepcopy(self.module, shared)
        module: nn.Module = self._local.module
        return module

    @torch.no_grad()
    def outputs(self, weights: Weights, x: Tensor) -> Tensor:
        tensors = self.layout.tensors(weights)
        rows = max(1, SCORING_VALUES // self._probe[0].numel())
        with ExitStack() as stack:
            if self._random_when_scoring:
                stack.enter_context(_DRAWING)
                stack.enter_context(torch_seeded(0))
            return torch.cat([self.forward(tensors, self.task.inputs(part)) for part in torch.split(x, rows)])

    def losses(self, outputs: Tensor, y: Tensor) -> Tensor:
        """The loss of each row: cross-entropy, or the squared error."""
        if self.task.classes:
            return functional.cross_entropy(outputs, y, reduction="none")
        return (outputs[:, 0] - y).square()

    def slopes(self, outputs: Tensor, y: Tensor) -> Tensor:
        """The derivative of `losses` by `outputs`, for any leading dimensions."""
        if self.task.classes:
            return outputs.softmax(-1).scatter_add_(-1, y[..., None], outputs.new_full((*y.shape, 1), -1.0))
        return 2 * (outputs - y[..., None])

    def frozen(self) -> dict[str, Tensor]:
        state = self.module.state_dict()
        return named(self.layout.frozen, [state[slot.names[0]] for slot in self.layout.frozen])

    def load_frozen(self, tensors: Mapping[str, Tensor]) -> None:
        check_fit(self.layout.frozen, tensors)
        for name, tensor in self.frozen().items():
            tensor.copy_(tensors[name])

    def state_dict(self, weights: Weights) -> dict[str, Tensor]:
        """What `load_state_dict` takes, in the module's order. Tied weights appear under each name, as copies."""
        tensors = self.frozen() | self.layout.tensors(weights)
        return {name: tensors[name].clone(memory_format=torch.contiguous_format) for name in self.module.state_dict()}
