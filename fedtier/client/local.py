"""What a device does with an instruction: the job that it trains, and the reply that it makes of the result."""

import functools
import math
import threading
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from fedtier.common.aggregation.scoring import ValidationSet, validation_set
from fedtier.common.aggregation.verdicts import FAILED_VALIDATION
from fedtier.common.compression.outbox import Draft, Outbox, Outgoing, drafts
from fedtier.common.compression.update import Update, Weights, difference, finite
from fedtier.common.config.settings import DEFAULT_STEPS, Client
from fedtier.common.model.abstract import AbstractModel
from fedtier.common.protocol.inbox import TrainInstruction
from fedtier.common.protocol.messages import Reply
from fedtier.common.protocol.run_setup import RunSetup
from fedtier.common.runtime.arrays import Array, like, to_numpy
from fedtier.common.runtime.seeds import derive, generator
from fedtier.common.task.examples import RowsOf, joined
from fedtier.common.task.parts import in_memory
from fedtier.common.task.sampling import batches_by_epochs, batches_by_steps, first_sample, public_weights, sampled
from fedtier.common.task.spec import TaskSpec
from fedtier.common.training.job import Job, Trained, job_under, whitening_under
from fedtier.common.training.whitening import RANK, Whitening

REFERENCE_ROWS = 500
WHITENING_ROWS = 200  # where there is no first sample
_thread = threading.local()


def strength(settings: Client, rows: int) -> float:
    """λ. The noise in a gradient from n rows falls as 1/√n, so a device with fewer rows is kept closer."""
    return settings.l1 * (math.sqrt(REFERENCE_ROWS / rows) if settings.l1_rule == "data" else 1.0)


@dataclass(frozen=True, eq=False)
class SelfValidation:
    """The first sample, and the model received. Simulated devices that were sent the same share one."""

    sample: ValidationSet
    setup: RunSetup

    @functools.cached_property
    def quality(self) -> float:
        return self.sample.qualities([self.sample.unchanged()])[0]

    @functools.cached_property
    def whitening(self) -> Whitening:
        """By the first sample, or else by public rows without labels. Users' own clients never ask for it."""
        return whitening_by(self.sample.rows if len(self.sample.rows) else self.setup.shared, self)

    @functools.cached_property
    def usual_gap(self) -> float:
        return _gap(self.sample.model, self.sample.rows, self.sample.rows)


def whitening_by(rows: RowsOf[Array], validation: SelfValidation, *keys: int | str) -> Whitening:
    setup, client = validation.setup, validation.setup.settings.client
    if client.whiten and len(rows) > (most := client.sample or WHITENING_ROWS):
        rng = generator(setup.settings.seed, "whitening", *keys)
        rows = rows.take(np.sort(rng.choice(len(rows), most, replace=False)))
    return whitening_under(client, setup.model, validation.sample.base, rows)


@dataclass(frozen=True)
class Work:
    """What it takes to make a reply of trained weights."""

    instruction: TrainInstruction
    examples: int
    validation: SelfValidation
    outbox: Outbox


@dataclass(frozen=True)
class Prepared(Work):
    job: Job


def prepare(instruction: TrainInstruction, name: str, rows: RowsOf[Array], outbox: Outbox) -> Prepared:
    validation = self_validation_for(instruction)
    # A rejected update was counted as used when it was sent.
    refused = outbox.balance_after(-2 if outbox.learns_of_rejection(instruction) else 0) < 0
    sound = refused and outbox.labels_sound(instruction.round_id.server, lambda: has_sound_labels(rows, validation))
    unlike = sound or defeats_batch_norm(rows, validation.sample)
    whitening = validation.whitening
    if not whitening and whitens_alone(instruction.setup.model.spec):
        whitening = whitening_by(rows, validation, name, *instruction.round_id)
    job = job_for(instruction, name, rows, validation.sample.rows, unlike)
    job = replace(job, start=outbox.starting_weights(instruction), whitening=whitening)
    return Prepared(instruction, len(rows), validation, outbox, job)


def whitens_alone(spec: TaskSpec) -> bool:
    """Whether a device's own rows can stand in for public ones. In a table they cover only its corner of the inputs."""
    return not spec.schema.features and (len(spec.shape) != 1 or spec.integers or spec.shape[0] > 2 * RANK)


def defeats_batch_norm(rows: RowsOf[Array], sample: ValidationSet) -> bool:
    """Whether nearly all rows are of one class, unlike the fleet's. BatchNorm takes out what a whole batch shares."""
    spec = sample.model.spec
    if not spec.classes or not sample.model.has_batch_norm:
        return False
    shares = np.bincount(to_numpy(rows.y), minlength=spec.outputs) / len(rows)
    return bool(shares.max() > 0.9 and (not spec.prior or spec.prior[shares.argmax()] < 0.6))


def has_sound_labels(rows: RowsOf[Array], validation: SelfValidation) -> bool:
    """False if the model gets hardly any of these rows right, although their inputs resemble the first sample's."""
    if len((sample := validation.sample).rows) < 2:
        return False
    model, some = sample.model, rows.take(np.arange(0, len(rows), math.ceil(len(rows) / len(sample.rows))))
    losses = validation_set(model, sample.base, some, like(np.ones(len(some), np.float32), some.y)).base_losses
    if np.quantile(to_numpy(losses), 0.25) < sample.guessing_loss / 2:
        return True
    if not model.supervised:  # a user's task does not tell inputs from labels
        return False
    return _gap(sample.model, some, sample.rows) > 2 * validation.usual_gap


def _gap(model: AbstractModel, rows: RowsOf[Array], others: RowsOf[Array]) -> float:
    """The median distance from a row's inputs to the nearest of the others. A row is not its own neighbour."""
    these, those = (
        to_numpy(model.inputs(in_memory(part).x)).reshape(len(part), -1).astype(np.float64) for part in (rows, others)
    )
    squares = (these**2).sum(1)[:, None] + (those**2).sum(1) - 2 * these @ those.T
    if rows is others:
        np.fill_diagonal(squares, math.inf)
    return math.sqrt(max(0, np.quantile(squares.min(1), 0.5, method="lower")))


def _self_validation(setup: RunSetup, weights: Weights, server_round: int) -> SelfValidation:
    rows = first_sample(setup.shared, setup.settings, server_round)
    if not len(rows):
        return SelfValidation(ValidationSet(setup.model, weights, rows), setup)
    sample = validation_set(setup.model, weights, rows, public_weights(setup.model.spec, rows, setup.settings))
    return SelfValidation(sample, setup)


def self_validation_for(instruction: TrainInstruction) -> SelfValidation:
    if not hasattr(_thread, "validation"):  # a thread serves the devices of an edge one after another
        _thread.validation = functools.lru_cache(maxsize=1)(_self_validation)
    found: SelfValidation = _thread.validation(instruction.setup, instruction.weights, instruction.round_id.server)
    return found


def fixed_steps(settings: Client, rows: int) -> int | None:
    """None if a request makes whole passes over so many rows. Otherwise it draws its batches anew from all of them."""
    if not settings.epochs:
        return settings.steps or DEFAULT_STEPS
    most = settings.most_steps
    return most if most and settings.epochs * math.ceil(rows / settings.batch) > most else None


def job_for(
    instruction: TrainInstruction, name: str, own: RowsOf[Array], sample: RowsOf[Array], unlike: bool = False
) -> Job:
    """Train on the device's rows together with the first sample. `unlike`: its rows are unlike the public ones."""
    settings = instruction.setup.settings.client
    # A flat round draws as a first edge round does, so that edges alone change nothing.
    keys = (
        instruction.setup.settings.seed,
        "train",
        instruction.round_id.server,
        max(1, instruction.round_id.edge),
        name,
    )
    if settings.mix and unlike and len(sample):
        # What such a device has to teach is of use only if it leaves the model as good on the public rows.
        sample = sample.take(np.resize(generator(*keys, "mix").permutation(len(sample)), len(own)))
    elif settings.mix and len(sample) > settings.mix * len(own):
        # Every device has the same sample. Where it outnumbers their own rows, the fleet learns little else.
        sample = sampled(
            sample, math.ceil(settings.mix * len(own)), instruction.setup.settings, generator(*keys, "mix")
        )
    rows = joined([own, sample]) if len(sample) else own
    if steps := fixed_steps(settings, len(rows)):
        batches = batches_by_steps(len(rows), settings.batch, steps, generator(*keys))
    else:
        batches = batches_by_epochs(len(rows), settings.batch, settings.epochs or 1, generator(*keys))
    model = instruction.setup.model
    job = job_under(settings, model, instruction.weights, rows, batches, derive(*keys), instruction.lr_factor)
    if settings.calibrate and model.supervised:
        offsets, importance = model.supervised.calibration(rows.y, len(own))
        job = replace(job, offsets=offsets, importance=importance)
    return replace(job, l1=strength(settings, len(own)), proximal=settings.proximal)


def validate(validation: SelfValidation, updates: Sequence[Update], tolerance: float) -> list[bool]:
    """Skewed rows always cost something on a balanced sample, hence the tolerance."""
    if not len(validation.sample.rows) or not validation.setup.settings.devices_validate:
        return [True] * len(updates)
    return [quality >= validation.quality - tolerance for quality in validation.sample.qualities(updates)]


def finish(prepared: Sequence[Work], trained: Sequence[Trained]) -> list[Reply]:
    """Each device's update, if the model that the edge will make of it passes validation. All are of one run."""
    setup, deltas = prepared[0].instruction.setup, {}
    replies = [Reply(one.instruction.round_id, "abstained", reason="diverged") for one in prepared]
    for i, (one, result) in enumerate(zip(prepared, trained, strict=True)):
        one.outbox.settle(one.instruction)
        shared = one.outbox.without_local(one.instruction, result.weights, one.validation.sample.rows)
        delta = difference(shared, one.instruction.weights)
        if finite(delta.values, delta.buffers):
            deltas[i] = one.outbox.with_residual(one.instruction, delta)
    if setup.settings.privacy.group > 1:  # to abstain would expose the others, and the sum has its own compression
        for i, delta in deltas.items():
            whole = Draft(Outgoing(delta, setup.model.layout, None), None).in_reply()
            replies[i] = Reply(prepared[i].instruction.round_id, "update", whole).with_metrics(trained[i].metrics)
        return replies
    drafted = dict(zip(deltas, drafts(setup, list(deltas.values()), setup.from_devices), strict=True))
    for validation in {prepared[i].validation for i in drafted}:
        own = [i for i in drafted if prepared[i].validation is validation]
        passed = validate(validation, [drafted[i].outgoing.update for i in own], setup.settings.client.tolerance)
        for i, valid in zip(own, passed, strict=True):
            one, draft = prepared[i], drafted[i]
            one.outbox.balance_after(1 if valid else -2)
            if valid:
                one.outbox.sent(one.instruction, draft)
                replies[i] = Reply(one.instruction.round_id, "update", draft.in_reply(), one.examples)
                replies[i] = replies[i].with_metrics(trained[i].metrics)
            else:
                replies[i] = Reply(one.instruction.round_id, "abstained", reason=FAILED_VALIDATION)
    return replies
