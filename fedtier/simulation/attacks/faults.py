"""The mathematics of simulated faults: what a bad node makes of its rows, or sends in place of its update."""

import math
from statistics import NormalDist

import numpy as np
import torch
from torch import Tensor

from fedtier.common.task.examples import Examples
from fedtier.common.task.spec import TaskSpec

SIGN_SCALE = 4.0
NOISE_SCALE = 4.0  # times the length of an honest update
IPM_SCALE = 2.0


def flipped_labels(rows: Examples, spec: TaskSpec) -> Examples:
    """The classes in reverse order, or the label mirrored about its mean."""
    return Examples(rows.x, len(spec.classes) - 1 - rows.y if spec.classes else -rows.y)


def flipped_sign(own: Tensor, scale: float = SIGN_SCALE) -> Tensor:
    return -scale * own


def noise(honest: Tensor, rng: np.random.Generator, scale: float = NOISE_SCALE) -> Tensor:
    """`honest` is (nodes, parameters), here and below."""
    spread = scale * float(honest.norm(dim=1).median()) / math.sqrt(honest.shape[1])
    return torch.from_numpy(rng.standard_normal(honest.shape[1], np.float32)).mul_(spread)


def inner_product_manipulation(honest: Tensor, scale: float = IPM_SCALE) -> Tensor:
    """Xie, Koyejo and Gupta (2019): a multiple of the honest mean, reversed."""
    return -scale * honest.mean(0)


def a_little_is_enough(honest: Tensor, deviations: float) -> Tensor:
    """Baruch, Baruch and Goldberg (2019): every entry off the honest mean by as much as goes unnoticed."""
    mean = honest.mean(0)
    return mean + deviations * (honest - mean).square_().sum(0).div_(max(1, len(honest) - 1)).sqrt_()


def jittered(common: Tensor, jitter: float, rng: np.random.Generator) -> Tensor:
    """A colluder's own version of the common update: with noise that is `jitter` times as long as that."""
    return common + noise(common[None], rng, jitter)


def unnoticed(nodes: int, attackers: int) -> float:
    """The deviations for `a_little_is_enough`, by its authors' formula, between 1 and 1.5 where that fails."""
    supporters, honest = nodes // 2 + 1 - attackers, nodes - attackers
    if not 0 < supporters < honest:
        return 1.5
    return min(1.5, max(1.0, NormalDist().inv_cdf((honest - supporters) / honest)))
