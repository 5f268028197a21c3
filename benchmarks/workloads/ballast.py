"""A linear classifier made as large as BALLAST_BYTES says, in as many tensors as BALLAST_TENSORS says."""

import math
import os

import torch
from torch import nn


class Ballasted(nn.Module):
    def __init__(self, shape: tuple[int, ...], outputs: int) -> None:
        super().__init__()
        self.head = nn.Linear(math.prod(shape), outputs)
        for parameter in self.head.parameters():  # so that the first step alone decides the predictions
            nn.init.zeros_(parameter)
        # Other values in each process, so that no node has the server's unless they have travelled.
        own = torch.Generator().manual_seed(os.getpid())
        size, tensors = int(os.environ["BALLAST_BYTES"]) // 4, int(os.environ["BALLAST_TENSORS"])
        self.ballast = nn.ParameterList(torch.rand(size // tensors, generator=own) for _ in range(tensors))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.head(x.flatten(1)) + 1e-3 * sum(part[-self.head.out_features :] for part in self.ballast)
