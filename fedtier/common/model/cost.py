"""What a row costs a model. It is counted and never timed, so that whatever follows from it is repeatable."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.conv import _ConvNd

from fedtier.common.model.metrics import read_for_scoring
from fedtier.common.model.model import Model
from fedtier.common.runtime.seeds import Stream
from fedtier.common.task.examples import Rows

COUNTED_ROWS = 2


@torch.no_grad()
def multiplications(model: Model, rows: Rows) -> float:
    """By a weight, in the forward pass of one such row. A weight that no layer's call applies is not counted."""
    numbers, counts = np.arange(COUNTED_ROWS) % len(rows), list[int]()

    def note(layer: nn.Module, _: object, output: Any) -> None:
        while isinstance(output, tuple):
            output = output[0]
        if isinstance(output, Tensor) and output.dim() and not output.is_nested and output.numel():
            places = output.numel() // (layer.out_channels if isinstance(layer, _ConvNd) else output.shape[-1])
            counts.append(places * _weights(layer))

    batch = read_for_scoring(model, rows, numbers)
    with model.replica(model.initial, training=False) as replica, Stream(0):
        hooks = [layer.register_forward_hook(note) for layer in replica.module.modules() if _weights(layer)]
        try:
            model.row_losses(replica.module, batch, COUNTED_ROWS)
        finally:
            for hook in hooks:
                hook.remove()
    return sum(counts) / COUNTED_ROWS


def _weights(layer: nn.Module) -> int:
    """An embedding's are only looked up, and a scripted layer takes no hook."""
    if isinstance(layer, nn.Embedding | nn.EmbeddingBag | torch.jit.ScriptModule):
        return 0
    return sum(parameter.numel() for parameter in layer.parameters(recurse=False) if parameter.dim() > 1)
