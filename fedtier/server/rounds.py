"""The server's loop: a round, its score, a checkpoint."""

import math
import time
from collections.abc import Callable, Mapping, Sequence

from fedtier.common.aggregation.steps import State
from fedtier.common.errors import InputError
from fedtier.common.model.metrics import evaluate
from fedtier.common.model.persistence import persistence
from fedtier.common.protocol.messages import RoundId
from fedtier.common.storage.names import SERVER_SCOPE
from fedtier.common.storage.store import Scope
from fedtier.common.task.fingerprints import repeatable
from fedtier.common.task.sums import metrics_of
from fedtier.common.task.supervised import Metrics
from fedtier.common.training.job import lr_factor
from fedtier.link.flower.poll import Poll, drive
from fedtier.server.baseline import public_only
from fedtier.server.device_scores import fleet_scores, with_holdout
from fedtier.server.folder import RunFolder
from fedtier.server.plan import Plan
from fedtier.server.private import guarantee_after
from fedtier.server.results import Summary, note_errors, write_results
from fedtier.server.strategy import ServerStrategy
from fedtier.server.totals import Totals

ERRORS_EVERY = 2.0  # seconds, at least, between two looks at a regression's errors for the live page
Watcher = Callable[[Totals, Metrics], None]


def resume(plan: Plan, folder: RunFolder) -> ServerStrategy:
    """The strategy as the folder's checkpoint left it."""
    strategy = ServerStrategy.for_fleet(
        folder.run, with_holdout(plan), plan.model, plan.pools, plan.own, tested=bool(plan.test), partial=plan.partial
    )
    if plan.start:
        strategy.state = State(plan.start)
    strategy.restore(Scope(folder.store, SERVER_SCOPE))
    # No fingerprint covers a model's code, but a change in that code shows in the test loss.
    if len(plan.test) and (was := folder.totals.metrics.get("loss")) and repeatable(plan.test):
        now = evaluate(plan.model, strategy.result(), plan.test)["loss"]
        if not math.isclose(now, was, rel_tol=1e-3, abs_tol=1e-5):
            raise InputError(
                f"{folder.path} holds another run: the model's code differs, for its test loss was {was:.4g} and is "
                f"now {now:.4g}. Undo that, or choose another --out."
            )
    return strategy


def run_rounds(
    strategy: ServerStrategy,
    plan: Plan,
    folder: RunFolder,
    roster: Mapping[str, int],
    complete: Callable[[Poll], None],
    watch: Watcher,
    attackers: Sequence[str] | None = None,
) -> Summary:
    """Go on to the last round, and write the results. `complete` gets a poll answered over the transport."""
    tested, spec = bool(len(plan.test)), plan.model.spec
    if tested and folder.totals.public_only is None and (alone := public_only(plan)):
        folder.totals.public_only = evaluate(plan.model, alone, plan.test)  # committed with the next round
        folder.note(public_only=folder.totals.public_only)
        del alone
    if unchanged := persistence(spec, plan.test):
        folder.note(persistence=unchanged)
    _note_privacy(plan, folder)
    looked = -math.inf
    for number in range(folder.totals.rounds + 1, plan.settings.server.rounds + 1):
        began = time.perf_counter()
        outcome = drive(strategy.round(RoundId(number), roster, lr_factor(plan.settings, number)), complete)
        weights = strategy.result()
        metrics = evaluate(plan.model, weights, plan.test) if tested else metrics_of(outcome.scores, spec)
        if plan.backdoor:
            metrics["attack_success"] = evaluate(plan.model, weights, plan.backdoor)["accuracy"]
        strategy.save(Scope(folder.store, SERVER_SCOPE))
        devices, edges = (outcome.below, outcome.verdicts) if plan.settings.topology.edges else (outcome.verdicts, [])
        folder.commit(metrics, time.perf_counter() - began, edges, devices, outcome.metrics)
        _note_privacy(plan, folder)
        watch(folder.totals, metrics)
        if time.perf_counter() - looked > ERRORS_EVERY:
            note_errors(plan, folder, weights)
            looked = time.perf_counter()

    scores = fleet_scores(strategy, plan, folder, roster, complete, lambda: public_only(plan))
    return write_results(plan, folder, strategy.result(), scores, attackers)


def _note_privacy(plan: Plan, folder: RunFolder) -> None:
    totals = folder.totals
    if guarantee := guarantee_after(plan.settings, plan.model.spec, totals.nodes, totals.edge_nodes):
        folder.note(privacy=guarantee)
