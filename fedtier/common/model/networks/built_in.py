"""The built-in architectures: their sizes, the names of their weights, and the weights that they begin with."""

import itertools
import math
from collections.abc import Sequence
from typing import Protocol

import numpy as np

from fedtier.common.config.importing import not_here
from fedtier.common.errors import InputError
from fedtier.common.model.networks.changes import Changes
from fedtier.common.model.networks.density import Density
from fedtier.common.model.networks.network import Network
from fedtier.common.model.networks.plain import Plain
from fedtier.common.runtime.seeds import derive, generator
from fedtier.common.storage.spill import in_blocks
from fedtier.common.task.spec import TaskSpec

HIDDEN = {"mlp": (64, 64), "cnn": (120, 84)}
CHANNELS, KERNEL = (6, 16), 5
MAX_BUILT_IN_PARAMETERS = 10**9


class Named(Protocol):
    """An architecture, as the settings or a model's file name it."""

    @property
    def source(self) -> str: ...

    @property
    def hidden(self) -> Sequence[int] | None: ...


def dense_sizes(shape: Sequence[int], outputs: int, hidden: Sequence[int]) -> list[tuple[int, int]]:
    """The inputs and the outputs of each fully connected layer."""
    sizes = list(itertools.pairwise([math.prod(shape), *hidden, outputs]))
    if sum(before * after for before, after in sizes) > MAX_BUILT_IN_PARAMETERS:
        raise InputError(f"model.hidden = {list(hidden)} gives more than a billion parameters. Use smaller layers.")
    return sizes


def convolved(shape: Sequence[int]) -> tuple[int, tuple[int, ...]]:
    """The padding of the convolutions, and the shape that they and their pooling leave."""
    if len(shape) != 3 or min(shape[1:]) < 4:
        raise InputError(f"model.source = 'cnn' needs images of 4×4 or more, not inputs of shape {shape}. Use mlp.")
    padding, sides = 0 if min(shape[1:]) >= 28 else KERNEL // 2, shape[1:]  # smaller images would shrink to nothing
    for _ in CHANNELS:
        sides = [(side + 2 * padding - KERNEL + 1) // 2 for side in sides]
    return padding, (CHANNELS[-1], *sides)


def hidden_of(architecture: Named) -> Sequence[int]:
    return HIDDEN[architecture.source] if architecture.hidden is None else architecture.hidden


def he_uniform(name: str, shape: Sequence[int], seed: int) -> np.ndarray:
    """From raw PCG64 bits: the same on every machine and library version."""
    bits, weights = np.random.PCG64(derive(seed, "initial weights", name)), np.empty(math.prod(shape), np.float32)
    for (block,) in in_blocks(weights):  # the raw bits take several times the room
        uniform = (bits.random_raw(len(block)) >> 40).astype(np.float32) / np.float32(2**23) - np.float32(1)
        block[:] = uniform * np.float32(math.sqrt(6 / math.prod(shape[1:])))
    return weights.reshape(shape)


def built_in(architecture: Named, spec: TaskSpec, seed: int) -> tuple[Network, dict[str, np.ndarray]]:
    """The network, and its first weights under the names that they have in its PyTorch module."""
    if architecture.source not in HIDDEN:
        raise not_here("model.source", architecture.source)
    if spec.anomaly and architecture.source == "mlp":
        return (density := Density(spec)), density.initial(generator(seed, "modes"))
    if not spec.shape and spec.own_task:
        raise InputError(f"model.source = {architecture.source!r} needs (input, label) pairs. Give your own model.")
    network, shape, layers = Plain(), spec.shape, dict[str, tuple[int, ...]]()
    if architecture.source == "cnn":
        padding, shape = convolved(spec.shape)
        network, pairs = Plain((padding,) * len(CHANNELS)), itertools.pairwise([spec.shape[0], *CHANNELS])
        layers = {str(3 * i): (after, before, KERNEL, KERNEL) for i, (before, after) in enumerate(pairs)}
    elif spec.schema.has_windows:
        network, shape = Plain((), changes := Changes(spec)), (changes.width,)
    prefix, first = "mlp." if network.changes else "", 3 * len(layers) + 1
    sizes = dense_sizes(shape, spec.outputs, hidden_of(architecture))
    layers |= {f"{prefix}{first + 2 * i}": (after, before) for i, (before, after) in enumerate(sizes)}
    layers |= {"linear": (spec.outputs, shape[0])} if network.changes else {}
    zero = list(layers)[-2:] if network.changes else []  # a forecast begins as persistence
    weights = {}
    for layer, size in layers.items():
        name = f"{layer}.weight"
        weights[name] = np.zeros(size, np.float32) if layer in zero else he_uniform(name, size, seed)
        weights[f"{layer}.bias"] = np.zeros(size[0], np.float32)
    return network, weights
