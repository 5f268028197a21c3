"""How one parameter of several jobs moves: the optimisers, as `torch.optim` has them, and the pulls to the start."""

import math
from typing import TYPE_CHECKING

from fedtier.common.model.networks.network import Gradient
from fedtier.common.runtime.arrays import Array, copied, namespace
from fedtier.common.runtime.kernels import kernels
from fedtier.common.storage.spill import evict

if TYPE_CHECKING:
    from fedtier.common.training.job import Job

BETAS, EPSILON = (0.9, 0.999), 1e-8
BLOCK = 1 << 16  # entries that Adam's dozen passes go over at once, so that they stay in the cache


def proximal_step(delta: Array, threshold: float) -> Array:
    """Soft-threshold `weights − received`, in place. What is within `threshold` of zero becomes exactly zero."""
    kernels(delta).shrink(delta, threshold)
    return delta


def shrink_towards(weights: Array, received: Array, threshold: float) -> None:
    weights -= received
    proximal_step(weights, threshold)
    weights += received


class Moving:
    def __init__(self, received: Array, job: "Job") -> None:
        self.all = self.weights = self._received = received  # `weights` are those of the jobs that still run
        self._job, self._steps, self._kernels = job, 0, kernels(received)
        self._moments: list[Array] = []

    def keep(self, jobs: int) -> None:
        self.weights, self._received = self.weights[:jobs], self._received[:jobs]
        self._moments = [moment[:jobs] for moment in self._moments]

    def with_pull(self, gradient: Gradient) -> Gradient:
        """FedProx's."""
        pull = self.weights - self._received
        gradient.add_to(pull, kept=self._job.proximal)
        return Gradient(pull)

    def step(self, gradient: Gradient, lr: float) -> None:
        job = self._job
        if not self._steps:
            self.all = self.weights = gradient.arranged(self._received)
            evict()
            moments = bool(job.momentum) if job.optimizer == "sgd" else 2
            self._moments = [namespace(self.all).zeros_like(self.all) for _ in range(moments)]
            self._received = copied(self.all) if job.l1 else self._received
        self._steps += 1
        (self._sgd if job.optimizer == "sgd" else self._adam)(gradient, lr)
        if job.l1:
            shrink_towards(self.weights, self._received, job.lr * job.lr_factor * job.l1)

    def _sgd(self, gradient: Gradient, lr: float) -> None:
        job = self._job
        if not self._moments:
            gradient.add_to(self.weights, -lr, kept=1 - lr * job.decay)
            return
        gradient.add_to(velocity := self._moments[0], kept=job.momentum)
        if job.decay:
            self._kernels.add_scaled(velocity, self.weights, job.decay)
        self._kernels.add_scaled(self.weights, velocity, -lr)

    def _adam(self, gradient: Gradient, lr: float) -> None:
        """The moments are kept as sums, without their factors of 1 − β, which saves two passes."""
        job, lines = self._job, self.weights.shape[1]
        of_mean, of_square = ((1 - beta) / (1 - beta**self._steps) for beta in BETAS)
        size = max(1, BLOCK * lines // math.prod(self.weights.shape))
        for at in range(0, lines, size):
            weights, mean, square, left = (x[:, at : at + size] for x in (self.weights, *self._moments, gradient.left))
            slope = Gradient(left, gradient.right).expanded()
            if job.decay and job.optimizer == "adam":
                slope = slope + job.decay * weights
            elif job.decay:
                weights *= 1 - lr * job.decay
            mean *= BETAS[0]
            mean += slope
            square *= BETAS[1]
            square += slope * slope
            root = namespace(square).sqrt(square)
            root += EPSILON / math.sqrt(of_square)
            step = mean * (lr * of_mean / math.sqrt(of_square))
            step /= root
            weights -= step
