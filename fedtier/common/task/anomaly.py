"""The built-in task that learns what is normal, and the model that it trains unless the user gives one."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fedtier.common.errors import InputError
from fedtier.common.task.spec import TaskSpec
from fedtier.common.task.task import Task

UNLABELLED, NORMAL, FAULT = 0.0, 1.0, 2.0  # `Examples.y`, which only scoring reads
MOST_INPUTS = 2048  # of one row
MOST_IN_WINDOW = 512  # inputs; a longer window counts from its end
MOST_MODES, MODE_PARAMETERS = 8, 1 << 16
LEAST_SPREAD, LEAST_FLAG_SPREAD = 0.02, 0.3  # in the units of the inputs. A flag that never changed may yet do so
FREEDOM = 8  # of the Student's t that training assumes, under which a fault among the rows pulls less
RARITY = 4  # how much more a rare mode costs than its likelihood says, as it may be a recurring fault
OVERALL = 0.3  # the weight of the single Gaussian in the score


@dataclass(frozen=True)
class Anomaly(Task):
    def loss(self, model: nn.Module, batch: Any) -> Tensor:
        return model.losses(batch[0]) if isinstance(model, Density) else anomaly_scores(model, batch[0])


def anomaly_scores(model: nn.Module, x: Tensor) -> Tensor:
    """(rows,). A user's model is an autoencoder, whose score is its mean squared error."""
    if isinstance(model, Density):
        return torch.as_tensor(model(x))
    rebuilt = model(x.clone())
    if not isinstance(rebuilt, Tensor) or rebuilt.shape[1:].numel() != x.shape[1:].numel():
        raise InputError(
            f"a model for anomalies must rebuild its input of shape {tuple(x.shape[1:])}, as an autoencoder does. "
            "Give it as many outputs as inputs, or remove model.source."
        )
    return (rebuilt.flatten(1) - x.flatten(1)).square().mean(1)


def _roles(spec: TaskSpec) -> tuple[list[int], list[float], list[int]]:
    """Among the inputs of one row: the places of those that are scored, their least spreads, and the clock's places."""
    roles: list[float | str] = [] if spec.schema.features else [LEAST_SPREAD] * math.prod(spec.shape)
    for feature in spec.schema.features:
        if feature.kind == "category":
            roles += [LEAST_FLAG_SPREAD] * feature.width
        else:  # a later date is no anomaly, but the hour tells what is normal
            roles += [LEAST_SPREAD if feature.kind == "number" else "", *["clock"] * 2 * len(feature.cycles)]
            roles += [LEAST_FLAG_SPREAD] * feature.gaps
    roles += ["clock"] * (spec.shape[-1] - len(roles))
    scored = {place: role for place, role in enumerate(roles) if isinstance(role, float)}
    return list(scored), list(scored.values()), [place for place, role in enumerate(roles) if role == "clock"]


class Gaussians(nn.Module):
    """With full covariances: each input is a linear function of the earlier ones and of the clock, plus noise."""

    def __init__(self, count: int, least: list[float], clock: int) -> None:
        super().__init__()
        self.least, inputs = least, len(least)
        self.means = nn.Parameter(torch.zeros(count, 1, inputs))
        self.log_spreads = nn.Parameter(torch.zeros(count, 1, inputs))
        # Two Gaussians share a square: one takes the inputs in order, and the other in reverse.
        self.slopes = nn.Parameter(torch.zeros(math.ceil(count / 2), inputs, inputs))
        self.by_clock = nn.Parameter(torch.zeros(count, clock, inputs)) if clock else None

    def forward(self, x: Tensor, clock: Tensor) -> tuple[Tensor, Tensor]:
        """Each input's squared error in units of its spread, as (count, rows, inputs), and the logs of the spreads."""
        count, _, inputs = self.means.shape
        centred = x - (self.means if self.by_clock is None else self.means + clock @ self.by_clock / 4)
        slopes = self.slopes.triu(1) if count == 1 else torch.cat([self.slopes.triu(1), self.slopes.tril(-1)])
        # Adam moves every slope alike, so with more inputs each must count for less.
        errors = centred - centred @ slopes * (2 / math.sqrt(inputs))
        least = x.new_tensor(self.least)
        spreads = least + self.log_spreads.clamp(max=10).exp()
        return (errors / spreads).square(), (spreads / least).log()


class Density(nn.Module):
    """A mixture of Gaussians for the modes of a row, and one Gaussian over all rows, or over whole windows."""

    def __init__(self, spec: TaskSpec, rng: np.random.Generator) -> None:
        super().__init__()
        self.scored, least, self.clock = _roles(spec)
        if not 0 < len(least) <= MOST_INPUTS:
            raise InputError(
                f"the built-in model for anomalies takes 1 to {MOST_INPUTS:,} inputs beside dates, and a row has "
                f"{len(least):,}. Check data.drop, or give an autoencoder as model.source."
            )
        self.window = spec.shape[0] if spec.schema.has_windows else 1
        self.steps = max(1, min(self.window, MOST_IN_WINDOW // len(least)))
        modes = 2 * max(1, min(MOST_MODES // 2, MODE_PARAMETERS // len(least) ** 2))
        self.modes = Gaussians(modes, least, len(self.clock))
        self.modes.means.detach().copy_(torch.from_numpy(rng.random((modes, 1, len(least))) - 0.5))
        self.shares = nn.Parameter(torch.zeros(modes))
        self.overall = Gaussians(1, least * self.steps, len(self.clock))

    def _parts(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        x = x.reshape(x.shape[0], self.window, -1)[:, -self.steps :]
        values, clock = x[..., self.scored], x[:, -1, self.clock] if self.clock else x
        return *self.modes(values[:, -1], clock), *self.overall(values.flatten(1), clock)

    def losses(self, x: Tensor) -> Tensor:
        """The negative log likelihood of both, for each input and up to a constant."""
        squares, spreads, all_squares, all_spreads = self._parts(x)
        by_mode = ((FREEDOM + 1) / 2 * (squares / FREEDOM).log1p() + spreads).sum(2)
        overall = ((FREEDOM + 1) / 2 * (all_squares / FREEDOM).log1p() + all_spreads).mean((0, 2))
        mixed = -(self.shares.log_softmax(0)[:, None] - by_mode).logsumexp(0)
        # The last term leads a mode that explains no row back to the rows.
        return overall + (mixed + 0.01 * by_mode.mean(0)) / len(self.scored)

    def forward(self, x: Tensor) -> Tensor:
        """The score. Of a window, the last row counts most, since that is the row which the alarm is about."""
        squares, spreads, all_squares, _ = self._parts(x)
        by_mode = RARITY * self.shares.log_softmax(0)[:, None] - (squares / 2 + spreads).sum(2)
        by_step = all_squares.reshape(x.shape[0], self.steps, -1).sum(2) / 2
        weights = [OVERALL * (step + 1) / self.steps for step in range(self.steps)]
        weights[-1] = 1.0 if self.steps > 1 else OVERALL
        usual = (self.shares.softmax(0) * (spreads.sum((1, 2)) - RARITY * self.shares.log_softmax(0))).sum()
        return (by_step @ x.new_tensor(weights) - by_mode.logsumexp(0) - usual) / len(self.scored)
