"""The built-in models, and the user's own `module:function`."""

import inspect
import itertools
import math
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import nn

from fedtier.common.config.importing import imported, names_code, not_here
from fedtier.common.config.settings import Architecture
from fedtier.common.errors import InputError
from fedtier.common.model.window_net import Changes, WindowNet
from fedtier.common.runtime.seeds import Stream, derive, generator
from fedtier.common.task.anomaly import Density
from fedtier.common.task.spec import TaskSpec

Factory = Callable[..., nn.Module]  # takes the shape of one input and the number of outputs, or nothing
MAX_BUILT_IN_PARAMETERS = 10**9


def mlp(shape: Sequence[int], outputs: int, hidden: Sequence[int] = (64, 64)) -> nn.Sequential:
    """Flatten, then fully connected layers with ReLU between them."""
    sizes = list(itertools.pairwise([math.prod(shape), *hidden, outputs]))
    if sum(before * after for before, after in sizes) > MAX_BUILT_IN_PARAMETERS:
        raise InputError(f"model.hidden = {list(hidden)} gives more than a billion parameters. Use smaller layers.")
    layers = [layer for before, after in sizes for layer in (nn.Linear(before, after), nn.ReLU())]
    return nn.Sequential(nn.Flatten(), *layers[:-1])


def cnn(shape: Sequence[int], outputs: int, hidden: Sequence[int] = (120, 84)) -> nn.Sequential:
    """5×5 convolutions of 6 and 16 channels, each with ReLU and 2×2 pooling, then `mlp`."""
    if len(shape) != 3 or min(shape[1:]) < 4:
        raise InputError(f"model.source = 'cnn' needs images of 4×4 or more, not inputs of shape {shape}. Use mlp.")
    padding = 0 if min(shape[1:]) >= 28 else 2  # smaller images would shrink to nothing
    features = nn.Sequential()
    for before, after in itertools.pairwise([shape[0], 6, 16]):
        features.extend([nn.Conv2d(before, after, 5, padding=padding), nn.ReLU(), nn.MaxPool2d(2)])
    return features.extend(mlp(features(torch.zeros(1, *shape)).shape[1:], outputs, hidden))


def initialise(module: nn.Module, seed: int) -> None:
    """He-uniform weights and zero biases, from raw PCG64 bits: the same on every machine and library version."""
    for name, parameter in module.named_parameters():
        if parameter.dim() == 1:
            nn.init.zeros_(parameter)
            continue
        bits = np.random.PCG64(derive(seed, "initial weights", name)).random_raw(parameter.numel())
        uniform = (bits >> 40).astype(np.float32) / np.float32(2**23) - np.float32(1)
        bound = np.float32(math.sqrt(6 / parameter[0].numel()))
        parameter.detach().copy_(torch.from_numpy(uniform * bound).view_as(parameter))


def own_factory(architecture: Architecture, folder: Path) -> Factory | None:
    """The user's function, looked for in `folder` first; None for a built-in model. For local settings only."""
    if not names_code(architecture.source):
        return None
    factory: Factory = imported("model.source", architecture.source, folder, "a function {}(shape, outputs)")
    return factory


def build(architecture: Architecture, spec: TaskSpec, seed: int, own: Factory | None) -> nn.Module:
    """A fresh module. Nothing is imported here: `architecture` may have come over the network."""
    with Stream(derive(seed, "initial weights")):
        if own:
            return _call(own, spec)
        if spec.anomaly and architecture.source == "mlp":
            return Density(spec, generator(seed, "modes"))
        built_in = {"mlp": mlp, "cnn": cnn}.get(architecture.source)
        if built_in is None:
            raise not_here("model.source", architecture.source)
        if not spec.shape and spec.own_task:
            raise InputError(f"model.source = {architecture.source!r} needs (input, label) pairs. Give your own model.")
        hidden = () if architecture.hidden is None else (architecture.hidden,)
        if spec.schema.has_windows and built_in is mlp:
            changes = Changes(spec)
            module: nn.Module = WindowNet(changes, mlp([changes.width], spec.outputs, *hidden), spec.outputs)
        else:
            module = built_in(spec.shape, spec.outputs, *hidden)
    initialise(module, seed)
    if isinstance(module, WindowNet):  # a forecast begins as persistence
        for layer in (module.linear, module.mlp[-1]):
            nn.init.zeros_(layer.get_parameter("weight"))
    return module


def _call(own: Factory, spec: TaskSpec) -> nn.Module:
    remedy = "It must take (shape of one input, outputs), or nothing, and return a torch.nn.Module."
    try:
        outputs = math.prod(spec.shape) if spec.anomaly else spec.outputs
        module = own(spec.shape, outputs) if inspect.signature(own).parameters else own()
    except Exception as error:
        raise InputError(f"model.source: the function raised {error!r}. {remedy}") from error
    if not isinstance(module, nn.Module):
        raise InputError(f"model.source: the function returned a {type(module).__name__}. {remedy}")
    return module
