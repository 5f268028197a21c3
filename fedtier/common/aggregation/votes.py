"""Colluders send nearly the same update, and honest devices do not. So updates that are alike share one vote."""

import functools
from collections.abc import Sequence

import numpy as np
import torch
from torch.nn.functional import normalize

from fedtier.common.aggregation.evidence import Evidence
from fedtier.common.aggregation.thresholds import CHANCE
from fedtier.common.compression.update import Update
from fedtier.common.runtime.seeds import generator

ALIKE = 0.9  # cosine between two updates, or between their changes of the outputs
ALIKE_IF_USEFUL = 0.98  # honest updates resemble each other while there is much to learn
IDENTICAL = 0.999  # but for rounding
CLOSER = 5  # times that copies are nearer to a cosine of 1 than ordinary updates are
BLOCK = 512  # updates compared with each other
SKETCH = 2039  # values that stand for an update. A prime, so that no layer's width lines up with it


@functools.lru_cache(maxsize=8)
def _axis(size: int) -> torch.Tensor:
    return torch.from_numpy(generator("votes").standard_normal(size, np.float32))


def sketch(update: Update, size: int) -> torch.Tensor:
    """Fold an update into SKETCH values with random signs, which roughly keeps the angles between updates."""
    values, signs = update.values, _axis(size // SKETCH + 1).sign().to(update.values.device)
    if (places := update.positions) is not None:
        values, places = values.cpu(), places.cpu()  # a GPU would add them up in any order
        return torch.zeros(SKETCH).index_add_(0, places % SKETCH, values * signs.cpu()[places // SKETCH])
    folded: torch.Tensor = signs[:-1] @ values[: size - size % SKETCH].view(-1, SKETCH)
    folded[: size % SKETCH] += signs[-1] * values[size - size % SKETCH :]
    return folded.cpu()


def crowds(found: Sequence[Evidence], sketches: Sequence[torch.Tensor]) -> list[int]:
    """For each update, how many are like it, itself included. One is useful if its agreement is beyond chance."""
    directions, changes = torch.stack([evidence.direction for evidence in found]), normalize(torch.stack([*sketches]))
    useful = torch.tensor([evidence.agreement > CHANCE for evidence in found])
    return _count_alike([directions, changes], torch.where(useful, ALIKE_IF_USEFUL, ALIKE))


def copies(updates: Sequence[Update], size: int, usual: float) -> list[int]:
    """The same, where no rows show what an update does. `usual` is the cosine between two ordinary updates.

    Where that is high, some honest updates are alike by chance, so copies must be far closer than it.
    """
    alike = min(IDENTICAL, max(ALIKE, 1 - (1 - usual) / CLOSER))
    sketches = normalize(torch.stack([sketch(update, size) for update in updates]))
    return _count_alike([sketches], torch.full((len(updates),), alike))


def _count_alike(views: Sequence[torch.Tensor], thresholds: torch.Tensor) -> list[int]:
    """Each view has a unit vector for each update. Two updates are alike if they are so in any view."""
    counts = torch.ones(len(thresholds)).long()
    # Sorted along one axis, copies are neighbours, so the cost stays linear.
    for block in torch.split((views[0] @ _axis(views[0].shape[1])).argsort(stable=True), BLOCK):
        cosines = torch.stack([view[block] @ view[block].T for view in views]).amax(0).fill_diagonal_(1.0)
        counts[block] = (cosines > thresholds[block, None]).sum(1)
    return counts.tolist()
