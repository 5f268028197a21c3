"""The server's loop: a round, its score on the test data, a checkpoint."""

import time
from collections.abc import Callable, Mapping
from typing import Any

from flwr.serverapp import Grid

from fedtier.common.metrics import Metrics, evaluate
from fedtier.common.store import Scope
from fedtier.link.messages import drive
from fedtier.server.folder import RunFolder, Totals
from fedtier.server.plan import Plan
from fedtier.server.strategy import ServerStrategy

Summary = dict[str, Any]
Watcher = Callable[[Totals, Metrics], None]


def run_rounds(plan: Plan, folder: RunFolder, grid: Grid, roster: Mapping[str, int], watch: Watcher) -> Summary:
    """Go on from the folder's checkpoint to the last round, and write the results."""
    strategy, store = (
        ServerStrategy.for_fleet(folder.run, plan.settings, plan.model, plan.pools),
        Scope(folder.store, "server"),
    )
    strategy.restore(store)
    metrics = None
    for number in range(folder.totals.rounds + 1, plan.settings.server.rounds + 1):
        began = time.perf_counter()
        outcome = drive(strategy.round((number, 0), roster), grid)
        metrics = evaluate(plan.model, strategy.state.weights, plan.test)
        strategy.save(store)
        devices, edges = (outcome.below, outcome.verdicts) if plan.settings.topology.edges else (outcome.verdicts, [])
        folder.commit(metrics, time.perf_counter() - began, edges, devices)
        watch(folder.totals, metrics)

    summary = _summary(plan, folder.totals, metrics or evaluate(plan.model, strategy.state.weights, plan.test))
    folder.finish(plan.model.state_dict(strategy.state.weights), summary)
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
    }
