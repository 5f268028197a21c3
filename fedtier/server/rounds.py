"""The server's loop: a round, its score on the test data, a checkpoint."""

import time
from collections.abc import Callable, Mapping
from typing import Any

from fedtier.common.metrics import Metrics, evaluate
from fedtier.common.saved import saved_model
from fedtier.common.store import Scope
from fedtier.link.poll import Poll, drive
from fedtier.server.folder import RunFolder, Totals
from fedtier.server.plan import Plan
from fedtier.server.strategy import ServerStrategy

Summary = dict[str, Any]
Watcher = Callable[[Totals, Metrics], None]


def resume(plan: Plan, folder: RunFolder) -> ServerStrategy:
    """The strategy as the folder's checkpoint left it."""
    strategy = ServerStrategy.for_fleet(folder.run, plan.settings, plan.model, plan.pools)
    strategy.restore(Scope(folder.store, "server"))
    return strategy


def run_rounds(
    strategy: ServerStrategy,
    plan: Plan,
    folder: RunFolder,
    roster: Mapping[str, int],
    complete: Callable[[Poll], None],
    watch: Watcher,
) -> Summary:
    """Go on to the last round, and write the results. `complete` is the carrier's way to get a poll answered."""
    metrics = None
    for number in range(folder.totals.rounds + 1, plan.settings.server.rounds + 1):
        began = time.perf_counter()
        outcome = drive(strategy.round((number, 0), roster), complete)
        metrics = evaluate(plan.model, strategy.state.weights, plan.test)
        strategy.save(Scope(folder.store, "server"))
        devices, edges = (outcome.below, outcome.verdicts) if plan.settings.topology.edges else (outcome.verdicts, [])
        folder.commit(metrics, time.perf_counter() - began, edges, devices)
        watch(folder.totals, metrics)

    summary = _summary(plan, folder.totals, metrics or evaluate(plan.model, strategy.state.weights, plan.test))
    folder.finish(saved_model(plan.model, strategy.state.weights, plan.settings.model), summary)
    return summary


def _summary(plan: Plan, totals: Totals, metrics: Metrics) -> Summary:
    layout = plan.model.layout
    return {
        "metrics": metrics,
        "rounds": totals.rounds,
        "parameters": sum(slot.shape.numel() for slot in layout.parameters + layout.frozen),
        "trained_parameters": layout.size,
        "bytes": totals.bytes,
        "seconds": totals.seconds,
        "verdicts": totals.verdicts,
        "missing": totals.missing(),
    }
