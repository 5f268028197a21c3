"""The built-in model for anomalies as a PyTorch module."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor, nn

from fedtier.common.model.networks.density import Density
from fedtier.common.task.anomaly import Likelihood


class DensityNet(nn.Module, Likelihood):
    """It only holds the weights, with which its network computes."""

    def __init__(self, network: Density, weights: Mapping[str, np.ndarray]) -> None:
        super().__init__()
        self.network, self.modes, self.overall, self.marginal = network, nn.Module(), nn.Module(), nn.Module()
        for name, array in weights.items():
            owner, _, key = name.rpartition(".")
            self.get_submodule(owner).register_parameter(key, nn.Parameter(torch.from_numpy(array)))

    def _weights(self) -> list[Tensor]:
        return [parameter[None] for parameter in self.parameters()]

    def losses(self, x: Tensor) -> Tensor:
        losses: Tensor = self.network.trace(self._weights(), x[None]).outputs[0, 0]
        return losses

    def forward(self, x: Tensor) -> Tensor:
        """The score of each row."""
        scores: Tensor = self.network.outputs(self._weights(), x[None])[0, 0]
        return scores
