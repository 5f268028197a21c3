"""Colluders send nearly the same update, and honest devices do not. So updates that are alike share one vote."""

import functools
from collections.abc import Sequence

import numpy as np
import torch

from fedtier.common.aggregation.evidence import Evidence
from fedtier.common.runtime.seeds import generator

ALIKE = 0.7  # cosine between two changes of the outputs
ALIKE_IF_USEFUL = 0.995  # honest updates resemble each other while there is much to learn
COPIED = 0.9999  # above this, and at the same length, the shared vote shrinks with the number of copies
BLOCK = 512  # updates compared with each other


@functools.lru_cache(maxsize=2)
def _axis(size: int) -> torch.Tensor:
    return torch.from_numpy(generator("votes").standard_normal(size, np.float32))


def votes(found: Sequence[Evidence], chance: float) -> list[float]:
    """An update is useful if its agreement is beyond `chance`."""
    directions = torch.stack([evidence.direction for evidence in found])
    lengths, crowds = torch.tensor([evidence.length for evidence in found]), torch.ones(len(found))
    alike = torch.tensor([ALIKE_IF_USEFUL if evidence.agreement > chance else ALIKE for evidence in found])
    axis = _axis(directions.shape[1])
    # Sorted along one axis, copies are neighbours, so the cost stays linear.
    for block in torch.split((directions @ axis).argsort(stable=True), BLOCK):
        cosines = (directions[block] @ directions[block].T).fill_diagonal_(1.0)
        copies = (cosines > COPIED) & torch.isclose(lengths[block, None], lengths[block], rtol=1 - COPIED)
        crowds[block] = ((cosines > alike[block, None]).sum(1) * copies.sum(1)).float()
    return crowds.reciprocal().tolist()
