"""Why a run's model is of no use, as far as the server can see, and what to do about it."""

import itertools
import math
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from fedtier.common.aggregation.verdicts import OUTRANKED, TRAIN_LOSS
from fedtier.common.config.settings import DEFAULT_STEPS
from fedtier.common.errors import InputError
from fedtier.common.model.metrics import evaluate
from fedtier.common.runtime.seeds import derive, generator
from fedtier.common.task.examples import Rows
from fedtier.common.task.sampling import batches_by_steps
from fedtier.common.task.supervised import Metrics
from fedtier.common.task.task import overrides
from fedtier.common.training.job import job_under, whitening_under
from fedtier.common.training.trainer import train
from fedtier.report.files import HistoryLines, Scored
from fedtier.server.fitness import MARGIN
from fedtier.server.odd_inputs import WILD, Samples, constant_columns, fault_in, sample_of
from fedtier.server.plan import Plan
from fedtier.server.totals import Totals

GROWN = 2.0  # times a loss, which noise does not reach
STILL = 1e-4  # share of a loss; training that changes it by less does nothing
TRIAL_ROWS, TRIAL_STEPS = 500, 50  # at most
FEW_ROUNDS = 10
_TOO_NOISY = (
    "The noise may be too large for so few rows, or the rounds too few. Try the run without privacy.epsilon in a "
    "simulation. More public rows, privacy.group and a trusted parent all help"
)
_FAULTY = "Look for a device with faulty data, such as other labels or units than the rest have"
_UNANSWERED = {
    "missing": "Most requests got no answer. Check the devices' connections, or raise the deadlines",
    "failed": "Most devices could not train. Their logs say why",
    "malformed": "Most updates were malformed. Give every node the same release and the same model",
    "abstained: no rows": "Most devices have no rows. Check their data",
}


def advice(plan: Plan, totals: Totals, run: Path) -> str:
    """The first cause for which there is evidence. An earlier cause can produce the symptoms of a later one."""
    said = sum(map(Counter, (totals.nodes or totals.edge_nodes).values()), Counter[str]())
    for start, remedy in _UNANSWERED.items():
        if 2 * _count(said, start) > said.total():
            return remedy
    parts = {"public rows": [] if plan.model.spec.unlabelled_public else plan.pools.parts, "test rows": [plan.test]}
    groups = {name: sample_of(some) for name, some in parts.items()} | {"devices' rows": plan.device_sample}
    samples = {name: rows for name, rows in groups.items() if rows}
    # With no test rows, each round's loss is that of the model which it began with.
    before = [evaluate(plan.model, plan.model.initial, plan.test)["loss"]] if len(plan.test) else []
    losses = before + _losses(run) or [math.nan]
    return (
        fault_in(dict([*samples.items()][:1]), plan.model.spec)
        or (_wrong_rate(plan, samples) if _labelled(plan) else None)
        or fault_in(samples, plan.model.spec)
        or _unused_updates(plan, totals, said, losses[0])
        or (_TOO_NOISY if plan.settings.privacy.epsilon else None)
        or (None if _labelled(plan) else _wrong_course(plan, losses))
        or _nothing_learnt(plan, totals, samples, losses)
    )


def _count(said: Counter[str], *starts: str) -> int:
    return sum(count for verdict, count in said.items() if verdict.startswith(starts) and OUTRANKED not in verdict)


def _labelled(plan: Plan) -> Rows:
    """Rows that the server can try training on. There may be none."""
    return plan.test if plan.model.spec.unlabelled_public else plan.pools.shared or plan.test


def _rate(plan: Plan) -> str:
    if plan.own.client or plan.settings.client.source:
        return "your own client's learning rate"
    return "the rate in Task.optimizer" if overrides(plan.model.task, "optimizer") else "client.lr"


def _wrong_course(plan: Plan, losses: Sequence[float]) -> str | None:
    """With no rows to train on, the server has only the devices' losses to go by."""
    if losses[-1] - losses[0] > (GROWN - 1) * abs(losses[0]):
        return f"The loss grew during training. Lower {_rate(plan)}, or look for a device with faulty data"
    if len(losses) > 1 and abs(losses[-1] - losses[0]) < STILL * abs(losses[0]):
        return f"Training hardly changes the loss. Raise {_rate(plan)}, or check client.train"
    return None


def _wrong_rate(plan: Plan, samples: Samples) -> str | None:
    """Train as a device does, on rows that the server has. What goes wrong then is no device's fault."""
    model, client, keys = plan.model, plan.settings.client, (plan.settings.seed, "advice")
    if plan.own.client:
        return None
    rows, rng = _labelled(plan), generator(*keys)
    rows = rows.take(rng.permutation(len(rows))[:TRIAL_ROWS])
    batches = batches_by_steps(len(rows), client.batch, min(TRIAL_STEPS, client.steps or DEFAULT_STEPS), rng)
    job = job_under(client, model, model.initial, rows, batches, derive(*keys), 1.0)
    (trained,) = train([replace(job, whitening=whitening_under(client, model, model.initial, rows))])
    before, after = (evaluate(model, weights, rows)["loss"] for weights in (model.initial, trained.weights))
    rate = _rate(plan)
    if not math.isfinite(before):
        return "The loss is not finite even before training. Check the model, the loss and the rows"
    # A good start has so low a loss that any step may double it.
    usual = max(abs(before), model.supervised.guessing_loss(rows.y) / GROWN if model.supervised else 0)
    if not all(loss - before <= (GROWN - 1) * usual for loss in (after, trained.metrics[TRAIN_LOSS])):
        largest = max((float(one.x.abs().max()) for one in samples.values() if one.x.is_floating_point()), default=0)
        if largest > WILD and not model.spec.coding:
            return (
                f"Training makes the loss grow, and the inputs reach {largest:.3g}. Scale them to a spread of about 1"
            )
        return f"Training makes the loss grow, even on the server's own rows. Lower {rate}"
    if abs(after - before) < STILL * abs(before):
        return f"Training hardly changes the loss, even on the server's own rows. Raise {rate}, or check client.train"
    return None


def _unused_updates(plan: Plan, totals: Totals, said: Counter[str], first: float) -> str | None:
    """Advice if most updates went unused, or if they were used and did harm."""
    last = totals.metrics.get("loss", 0.0)
    if 2 * _count(said, "abstained: diverged") > said.total() or last is None or not math.isfinite(last):
        remedy = _FAULTY if _labelled(plan) else f"Lower {_rate(plan)}, or look for faulty data"
        remedy = "Lower your own client's learning rate, or check its rows" if plan.own.client else remedy
        return f"The devices' training leads to numbers that are not finite. {remedy}"
    if 2 * (unused := _count(said, "abstained", "rejected")) > said.total():
        return f"{unused:,} of {said.total():,} updates were rejected or not sent. {_FAULTY}"
    if totals.edge_verdicts and not totals.edge_verdicts.get("kept"):
        return "The devices' updates were kept, but no edge's was. The verdicts in history.jsonl say why"
    if plan.settings.model.start and last > first:
        return _FAULTY
    return None


def _losses(run: Path) -> list[float]:
    with suppress(InputError):
        losses = [line.metrics.get("loss") for line in HistoryLines(run, Scored).new()]
        return [loss if isinstance(loss, float) else math.nan for loss in losses]
    return []


def _nothing_learnt(plan: Plan, totals: Totals, samples: Samples, losses: Sequence[float]) -> str:
    """`losses` are those before the first round and after each."""
    alone = totals.public_only
    if alone and len(plan.test) and not _has_learnt(alone, losses[0], len(plan.test)):
        constant = ", ".join(constant_columns(samples, plan.model.spec))
        remedy = (
            f"Look for a stuck sensor, as there is no change in {constant:.200}"
            if constant
            else "Check the label, and that the inputs that decide it are there"
        )
        more = ". If all is well, raise server.rounds" * (totals.rounds < FEW_ROUNDS)
        return (
            f"The public rows alone teach nothing either, so the label may be unrelated to the inputs. {remedy}{more}"
        )
    late = losses[(len(losses) - 1) // 2 :]
    if all(later < earlier for earlier, later in itertools.pairwise(late)):
        return "The loss was still falling. Raise server.rounds"
    if alone:
        return f"The public rows alone give a better model. {_FAULTY}"
    return (
        "The loss has stopped falling. Check that the label depends on the inputs, and means the same on every device"
    )


def _has_learnt(metrics: Metrics, first: float, rows: int) -> bool:
    """Whether a model with these test metrics is clearly better than guessing."""
    if "r2" in metrics:
        return bool(metrics["r2"] > MARGIN / 2)
    if "recall" in metrics and isinstance(metrics["recall"], dict):
        chance = 1 / len(metrics["recall"])
        return bool(metrics["balanced_accuracy"] - chance > max(MARGIN * chance, 1 / math.sqrt(rows)))
    return bool(first - metrics["loss"] > MARGIN * abs(first))
