"""PyTorch's fused optimisers, with only what the reference loop calls.

Making a `torch.optim` object imports the compiler, which takes a quarter of a small run.
"""

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.adam import adam
from torch.optim.sgd import sgd

from fedtier.common.training.batched.rules import BETAS, EPSILON
from fedtier.common.training.job import Job


class LightOptimizer(Optimizer):
    """As the job's `torch.optim.SGD`, `Adam` or `AdamW`."""

    def __init__(self, parameters: list[nn.Parameter], job: Job) -> None:
        self.param_groups, self._job, self._parameters = [{"lr": job.lr}], job, parameters
        self._state: dict[int, list[Tensor]] = {}

    def _state_of(self, parameter: nn.Parameter) -> list[Tensor]:
        """SGD's velocity, if it has momentum. For Adam, both moments and the number of steps."""
        if id(parameter) not in self._state:
            if self._job.optimizer == "sgd":
                state = [torch.zeros_like(parameter)] if self._job.momentum else []
            else:
                state = [*map(torch.zeros_like, [parameter] * 2), torch.zeros((), device=parameter.device)]
            self._state[id(parameter)] = state
        return self._state[id(parameter)]

    def step(self) -> None:  # type: ignore[override]
        job, lr = self._job, self.param_groups[0]["lr"]
        if not (live := [(p, p.grad, *self._state_of(p)) for p in self._parameters if p.grad is not None]):
            return
        weights, gradients, *state = map(list, zip(*live, strict=True))
        if job.optimizer == "sgd":
            sgd(
                weights, gradients, state[0] if state else [], fused=True, lr=lr,
                weight_decay=job.decay, momentum=job.momentum, dampening=0, nesterov=False, maximize=False,
            )  # fmt: skip
            return
        adam(
            weights, gradients, state[0], state[1], [], state[2], fused=True, lr=lr,
            weight_decay=job.decay, decoupled_weight_decay=job.optimizer == "adamw",
            beta1=BETAS[0], beta2=BETAS[1], eps=EPSILON, amsgrad=False, maximize=False,
        )  # fmt: skip
