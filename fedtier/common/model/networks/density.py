"""The built-in model for anomalies. It has three parts, each of which finds faults that the others miss.

A mixture of Gaussians learns the modes of a row, one Gaussian the correlations over all, and another each input alone.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fedtier.common.errors import InputError
from fedtier.common.model.networks.network import Gradient, Network
from fedtier.common.runtime.arrays import Array, concatenate, like, namespace
from fedtier.common.runtime.kernels import kernels
from fedtier.common.task.spec import TaskSpec

MOST_INPUTS = 2048  # of one row
MOST_IN_WINDOW = 512  # inputs; a longer window counts from its end
MOST_MODES, MODE_PARAMETERS = 8, 1 << 16
LEAST_SPREAD, LEAST_FLAG_SPREAD = 0.05, 0.3  # in the units of the inputs. A flag that never changed may yet do so
LEAST_MODE_SPREAD = 0.1  # a mode sees fewer rows, so more inputs happen to be constant in it
MOST_LOG_SPREAD = 10
FREEDOM = 8  # of the Student's t that training assumes, under which a fault among the rows pulls less
RARITY = 8  # how much more a rare mode costs than its likelihood says, as it may be a recurring fault
OVERALL = 0.6  # the weight of the overall Gaussian in the score of a row without a window
MARGINAL, USUAL = 0.6, 3  # the weight of an input taken alone, and the spreads from its mean beyond which it counts
PAST, MOST_STEP = 3.0, 0.4  # the most that a window's earlier steps weigh together and each, beside 1 for its last
RECALL = 0.01  # the weight in the loss of a term that leads a mode that explains no row back to the rows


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


def _shapes(name: str, count: int, inputs: int, clock: int, *, correlated: bool = True) -> dict[str, tuple[int, ...]]:
    shapes = {"means": (count, 1), "log_spreads": (count, 1)} | ({"by_clock": (count, clock)} if clock else {})
    # Two Gaussians share a square of slopes: one takes the inputs in order, and the other in reverse.
    shapes |= {"slopes": (math.ceil(count / 2), inputs)} if correlated else {}
    return {f"{name}.{key}": (*shape, inputs) for key, shape in shapes.items()}


def _damped(squares: Array, inputs: int = 1) -> Array:
    """Student's t's negative log density, up to a constant. Each square is a sum over so many `inputs`."""
    return (FREEDOM + inputs) / 2 * namespace(squares).log1p(squares / FREEDOM)


def _slope_of_damped(squares: Array, inputs: int = 1) -> Array:
    return (FREEDOM + inputs) / 2 / (FREEDOM + squares)


class _Gaussians:
    """One pass through Gaussians. Its arrays are (jobs, Gaussians, rows, inputs).

    Each input is a linear function of the clock and, if there are slopes, of the earlier inputs, plus noise.
    """

    def __init__(self, weights: Sequence[Array], least: Array, x: Array, clock: Array | None) -> None:
        means, self._log_spreads, *rest = weights
        self._xp, self._kernels = namespace(x), kernels(x)
        self._clock = None if clock is None else clock[:, None]
        self._centred = left = x[:, None] - (means if clock is None else means + self._clock @ rest.pop(0) / 4)
        self._gain = 2 / math.sqrt(len(least))  # Adam moves every slope alike, so with more inputs each counts for less
        self._slopes = self._kernels.triangle(rest[0], upper=True) if rest else None
        if means.shape[1] > 1:
            self._slopes = concatenate([self._slopes, self._kernels.triangle(rest[0], upper=False)], 1)
        if rest:
            left = left - left @ self._slopes * self._gain
        self._grown = self._xp.exp(self._log_spreads.clip(max=MOST_LOG_SPREAD))
        self._spreads = least + self._grown
        self._errors = left / self._spreads
        self.squares = self._errors * self._errors  # in units of the spreads
        self.logs = self._xp.log(self._spreads / least).sum(3)  # of the spreads, as (jobs, Gaussians, 1)

    def gradients(self, by_square: Array, by_logs: Array) -> list[Array]:
        """From the derivatives of the loss by the `squares`, and for each row by the `logs`."""
        pull = 2 * by_square * self._errors
        by_spread = (by_logs.sum(2)[..., None] - (pull * self._errors).sum(2))[:, :, None] / self._spreads
        by_mean, slopes = -pull / self._spreads, []
        if self._slopes is not None:
            back = by_mean * self._gain
            by_mean, by_slope = by_mean - back @ self._slopes.mT, self._centred.mT @ back
            half = math.ceil(by_slope.shape[1] / 2)
            slopes = [self._kernels.triangle(by_slope[:, :half], upper=True)]
            if by_slope.shape[1] > 1:
                slopes[0] += self._kernels.triangle(by_slope[:, half:], upper=False)
        by_log_spread = by_spread * self._grown * (self._log_spreads <= MOST_LOG_SPREAD)
        by_clock = [] if self._clock is None else [self._clock.mT @ by_mean / 4]
        return [by_mean.sum(2)[:, :, None], by_log_spread, *by_clock, *slopes]

    def costs(self) -> Array:
        """Return the negative log likelihood if each input's noise follows Student's t."""
        return _damped(self.squares).sum(3) + self.logs

    def gradients_of_costs(self, by_cost: Array) -> list[Array]:
        return self.gradients(by_cost[..., None] * _slope_of_damped(self.squares), by_cost)


class _Parts(NamedTuple):
    values: Array  # (jobs, rows, steps, scored inputs)
    log_shares: Array  # (jobs, modes, 1)
    modes: _Gaussians
    overall: _Gaussians
    marginal: _Gaussians


class _Trace:
    """Its one output is the loss: the negative log likelihood of all parts, for each input and up to a constant."""

    def __init__(self, parts: _Parts, by_row: bool) -> None:
        self._parts, self._by_row = parts, by_row
        (values, log_shares, modes, overall, marginal), (steps, inputs) = parts, parts.values.shape[2:]
        costs = modes.costs()
        self._joint = log_shares - costs
        mixed = RECALL * costs.mean(1)[:, None] - kernels(costs).log_sum_exp(self._joint, 1)[:, None]
        # One t for all inputs of a step: a fault that is a little off in many of them pulls less too.
        self._by_step = overall.squares.reshape(values.shape).sum(3)[:, None]
        losses = (_damped(self._by_step, inputs).mean(3) + overall.logs / steps + mixed + marginal.costs()) / inputs
        self.outputs = losses.swapaxes(0, 2) if by_row else losses

    def gradients(self, error: Array) -> list[Gradient]:
        (values, log_shares, modes, overall, marginal), xp = self._parts, namespace(error)
        steps, inputs = values.shape[2:]
        each = (error.swapaxes(0, 2) if self._by_row else error) / inputs
        explained = kernels(error).softmax(self._joint, 1)
        shares = ((xp.exp(log_shares) - explained) * each).sum(2)
        of_modes = modes.gradients_of_costs((explained + RECALL / explained.shape[1]) * each)
        by_step = (each / steps)[..., None] * _slope_of_damped(self._by_step, inputs)
        by_square = xp.broadcast_to(by_step[:, 0, :, :, None], values.shape).reshape(overall.squares.shape)
        of_overall = overall.gradients(by_square, each / steps)
        return [Gradient(one) for one in (shares, *of_modes, *of_overall, *marginal.gradients_of_costs(each))]


class Density(Network):
    """The overall Gaussian is over whole windows, if the rows are windows."""

    def __init__(self, spec: TaskSpec) -> None:
        self.scored, least, self.clock = _roles(spec)
        if not 0 < len(least) <= MOST_INPUTS:
            raise InputError(
                f"the built-in model for anomalies takes 1 to {MOST_INPUTS:,} inputs beside dates, and a row has "
                f"{len(least):,}. Check data.drop, or give an autoencoder as model.source."
            )
        self.window = spec.shape[0] if spec.schema.has_windows else 1
        self.steps = max(1, min(self.window, MOST_IN_WINDOW // len(least)))
        self._least = np.array(least * self.steps, np.float32)
        self._least_by_mode = np.array(least * min(2, self.steps), np.float32).clip(LEAST_MODE_SPREAD)
        self.modes = 2 * max(1, min(MOST_MODES // 2, MODE_PARAMETERS // len(self._least_by_mode) ** 2))
        earlier = [min(MOST_STEP, 2 * PAST / self.steps) * step / (self.steps - 1) for step in range(1, self.steps)]
        self._earlier = np.array(earlier, np.float32)

    def initial(self, rng: np.random.Generator) -> dict[str, np.ndarray]:
        inputs, clock = len(self._least_by_mode), len(self.clock)
        shapes = _shapes("modes", self.modes, inputs, clock) | _shapes("overall", 1, len(self._least), clock)
        shapes |= _shapes("marginal", 1, inputs, clock, correlated=False)
        weights = {name: np.zeros(shape, np.float32) for name, shape in ({"shares": (self.modes,)} | shapes).items()}
        weights["modes.means"][...] = rng.random((self.modes, 1, inputs)) - 0.5
        return weights

    def _parts(self, weights: Sequence[Array], inputs: Array) -> _Parts:
        (jobs, rows), each = inputs.shape[:2], 3 + bool(self.clock)  # weights of a part that has slopes
        x = inputs.reshape(jobs, rows, self.window, -1)[:, :, -self.steps :]
        values = x if len(self.scored) == x.shape[3] else kernels(x).contiguous(x[..., self.scored])
        clock, last = x[:, :, -1][..., self.clock] if self.clock else None, values[:, :, -1]
        # The mean of the earlier steps tells which device or mode this is, and shows a shift that lasts.
        row = concatenate([values[:, :, :-1].mean(2), last], 2) if self.steps > 1 else last
        least = like(self._least_by_mode, x)
        return _Parts(
            values,
            (weights[0] - kernels(x).log_sum_exp(weights[0], 1)[:, None])[..., None],
            _Gaussians(weights[1 : 1 + each], least, row, clock),
            _Gaussians(weights[1 + each : 1 + 2 * each], like(self._least, x), values.reshape(jobs, rows, -1), clock),
            _Gaussians(weights[1 + 2 * each :], least, row, clock),
        )

    def trace(self, weights: Sequence[Array], inputs: Array, first: int = 0) -> _Trace:
        return _Trace(self._parts(weights, inputs), by_row=False)

    def row_trace(self, weights: Sequence[Array], inputs: Array, first: int = 0) -> _Trace:
        """Each row counts as a job. The slopes' gradients are triangles, so they cannot stay products."""
        return _Trace(self._parts(weights, inputs.swapaxes(0, 1)), by_row=True)

    def outputs(self, weights: Sequence[Array], inputs: Array) -> Array:
        """The score. Of a window, the last row counts most, since that is the row which the alarm is about."""
        values, log_shares, modes, overall, marginal = self._parts(weights, inputs)
        costs, squares = modes.logs - RARITY * log_shares, overall.squares.reshape(values.shape)
        usual = (namespace(inputs).exp(log_shares) * costs).sum(1)
        scores = -kernels(inputs).log_sum_exp(-costs - modes.squares.sum(3) / 2, 1) - usual
        scores = scores + (OVERALL if self.steps == 1 else 1) * squares[:, :, -1].sum(2) / 2
        if self.steps > 1:  # damped, so that a fault that lasts adds up but a single one does not go on raising alarms
            scores = scores + (_damped(squares[:, :, :-1]).sum(3) * like(self._earlier, inputs)).sum(2)
        # Frequent faults teach the other parts their correlations, but hardly move this one.
        return scores[:, None] / len(self.scored) + MARGINAL * (marginal.squares - USUAL**2).clip(min=0).mean(3)

    def activations(self, weights: Sequence[Array], inputs: Array) -> int:
        each = 6 * ((self.modes + 1) * len(self._least_by_mode) + len(self._least))
        return int(math.prod(inputs.shape) + each * math.prod(inputs.shape[:2]))
