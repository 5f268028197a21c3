"""Aggregation as a list of steps. Each takes a state and the round's updates, and gives both back with measurements."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from torch import Tensor

from fedtier.common.aggregation.reputation import Reputations
from fedtier.common.aggregation.scoring import ValidationSet, validation_set
from fedtier.common.aggregation.verdicts import Verdict
from fedtier.common.compression.update import Update, Weights
from fedtier.common.config.settings import Settings
from fedtier.common.model.model import Model
from fedtier.common.protocol.messages import RoundId
from fedtier.common.runtime.seeds import derive, generator
from fedtier.common.storage.store import Store
from fedtier.common.task.examples import Rows
from fedtier.common.task.sampling import batches_by_steps, public_weights, sampled, second_sample
from fedtier.common.training.job import Job, job_under


@dataclass(frozen=True)
class State:
    """All that an aggregator carries from one round to the next."""

    weights: Weights
    velocity: Tensor | None = None
    residual: Tensor | None = None  # what compression has kept from the children so far
    average: Weights | None = None  # of the recent rounds' weights
    reputations: Reputations = field(default_factory=Reputations)
    chosen: Weights | None = None  # the run's model, if it is an earlier round's or has unlearnt a backdoor


@dataclass(frozen=True)
class Contribution:
    """A child's well-formed update, and what the child says of it."""

    update: Update
    examples: int = 1
    metrics: Mapping[str, float] = field(default_factory=dict)  # with its `train_loss`
    share: float = 1.0  # its weight in the mean, as the steps so far have set it


Updates = Mapping[str, Contribution]  # by sender, in name order


@dataclass(frozen=True, eq=False)
class Round:
    """What every step of one round may read."""

    id: RoundId
    aggregator: str  # its name, which keys its random draws
    settings: Settings
    model: Model
    start: State
    held: Rows  # public rows that no child has seen
    lr_factor: float = 1.0
    faulty: Sequence[str] = ()  # the senders whose updates were malformed, or failed their own validation

    @functools.cached_property
    def validation(self) -> ValidationSet:
        """The round's sample of the held rows, with the weights that the updates apply to."""
        return self._scoring_on(second_sample(self.held, self.settings, self.id.server))

    @functools.cached_property
    def quick(self) -> ValidationSet:
        """A smaller sample, for checks that are made in every round. Without `server.quick_sample` it is the same."""
        size = self.settings.server.quick_sample
        if size == "auto" or not 0 < size < len(self.validation.rows):
            return self.validation
        rng = generator(self.settings.seed, "quick sample", *self.id)
        return self._scoring_on(sampled(self.held, size, self.settings, rng))

    def _scoring_on(self, rows: Rows) -> ValidationSet:
        weights = public_weights(self.model.spec, rows, self.settings)
        return validation_set(self.model, self.start.weights, rows, weights)

    def job_on(self, public: Rows, weights: Weights, steps: int, purpose: str) -> Job:
        """The aggregator's own training, by the devices' rule."""
        client, keys = self.settings.client, (self.settings.seed, purpose, *self.id, self.aggregator)
        batches = batches_by_steps(len(public), client.batch, steps, generator(*keys))
        job = job_under(client, self.model, weights, public, batches, derive(*keys), self.lr_factor)
        return replace(job, importance=public_weights(self.model.spec, public, self.settings))


@dataclass(frozen=True)
class Measurements:
    rejected: Mapping[str, str] = field(default_factory=dict)  # the reason for each update that the step took out
    losses: Mapping[str, float] = field(default_factory=dict)  # of the model after each update alone
    change: bytes | None = None  # the round's step, as the children are to be sent it


class StepResult(NamedTuple):
    state: State
    updates: Updates  # those that are still in
    measurements: Measurements = Measurements()


class Step(ABC):
    @abstractmethod
    def __call__(self, round: Round, state: State, updates: Updates) -> StepResult: ...

    def save(self, store: Store) -> None:  # noqa: B027
        """Store the state of an object that the step wraps. Other steps keep all of theirs in `State`."""

    def restore(self, store: Store) -> None:  # noqa: B027
        """Read back what `save` has stored."""


def without(state: State, updates: Updates, rejected: Mapping[str, str]) -> StepResult:
    """The result of a step that only takes updates out."""
    return StepResult(state, {n: one for n, one in updates.items() if n not in rejected}, Measurements(rejected))


def aggregate(steps: Sequence[Step], round: Round, updates: Updates) -> tuple[State, list[Verdict], bytes | None]:
    """The next state, a verdict on each update, and the `change` that a step has measured."""
    state, left, all_ = round.start, updates, Measurements()
    for step in steps:
        state, left, found = step(round, state, left)
        all_ = replace(
            all_,
            rejected={**all_.rejected, **found.rejected},
            losses={**all_.losses, **found.losses},
            change=found.change or all_.change,
        )
    verdicts = [
        Verdict(name, "kept" if name in left else "rejected", all_.rejected.get(name, ""), all_.losses.get(name))
        for name in updates
    ]
    return state, verdicts, all_.change
