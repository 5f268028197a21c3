"""The end of a run: its summary, the check of its model, and the files that hold both."""

import logging
from collections.abc import Sequence
from typing import NotRequired, TypedDict

import msgspec

from fedtier.common.aggregation.verdicts import suspicion
from fedtier.common.compression.update import Weights
from fedtier.common.model.persistence import without_class_loss
from fedtier.common.model.saved import MODEL_FILE, file_digest, saved_model
from fedtier.common.task.ranking import positive_class
from fedtier.common.task.spec import TaskSpec
from fedtier.common.task.supervised import Metrics, Regression
from fedtier.report.units import tallied
from fedtier.server import device_scores
from fedtier.server.advice import advice
from fedtier.server.alarms import note_curve, tested_under, thresholds_for
from fedtier.server.device_scores import UNSCORED, FleetScores, fleet_metrics, summarised
from fedtier.server.folder import RunFolder
from fedtier.server.gate import objection
from fedtier.server.plan import Plan
from fedtier.server.residuals import errors_of
from fedtier.server.totals import NodeSummary

log = logging.getLogger(__name__)


class Summary(TypedDict):
    """The content of summary.json."""

    metrics: Metrics  # on the test rows or, with none, on the rows that the devices report on
    device_metrics: NotRequired[Metrics]  # on the devices' rows: the fleet's, with its `sites` and `devices` beneath
    personal_metrics: NotRequired[Metrics]  # the same, of each device's own model
    public_only: Metrics | None  # of a model trained on the public rows alone
    persistence: NotRequired[Metrics]  # a forecast's `metrics` if the last known label were predicted
    client_metrics: NotRequired[dict[str, float]]  # that the user's own clients reported in the last round
    positive: NotRequired[str]  # the class that `pr_auc` and an alarm are about
    threshold: NotRequired[float]  # for alarms, as it is stored with the model
    device_thresholds: NotRequired[dict[str, float]]  # of the devices that have their own
    rounds: int
    parameters: int
    trained_parameters: int
    bytes: dict[str, int]  # by link
    seconds: float
    verdicts: dict[str, int]  # on devices
    edge_verdicts: dict[str, int]
    missing: list[str]
    nodes: dict[str, NodeSummary]
    suspects: list[str]  # the nodes that were found at fault more often than not
    attackers: NotRequired[list[str]]  # the nodes that really were bad, which only a simulation knows
    privacy: NotRequired[dict[str, object]]  # a `Guarantee`, with its `sentence`
    withheld: NotRequired[str]  # why the model is not fit to deliver


def write_results(
    plan: Plan, folder: RunFolder, weights: Weights, scores: FleetScores | None, attackers: Sequence[str] | None
) -> Summary:
    tested, spec = bool(len(plan.test)), plan.model.spec
    if scores and scores.public_only:
        folder.totals.public_only = fleet_metrics(scores.public_only, spec)
        folder.note(public_only=folder.totals.public_only)
    if scores and not tested and (unchanged := _persistence_on_devices(scores, spec)):
        folder.note(persistence=unchanged)
    summary = _summary(plan, folder, scores)
    if attackers is not None:
        summary["attackers"] = sorted(attackers)
    note_errors(plan, folder, weights)
    note_curve(plan, folder, weights, scores)
    if thresholds := thresholds_for(plan, weights, scores, summary["suspects"]):
        summary["threshold"], summary["device_thresholds"] = thresholds.fleet, dict(thresholds.devices)
        summary["metrics"] = summary["metrics"] | (tested_under(thresholds, plan, weights) if tested else {})
    if reason := untrained(summary) or _objection(plan, weights, scores):
        summary["withheld"] = reason if reason == UNSCORED else f"{reason}. {advice(plan, folder.totals, folder.path)}"
        log.warning("the model is not fit to deliver: %s", summary["withheld"])
    like = file_digest(folder.path / MODEL_FILE)
    threshold = summary.get("threshold")
    folder.finish(saved_model(plan.model, weights, plan.settings.model, like, threshold, partial=plan.partial), summary)
    return summary


def note_errors(plan: Plan, folder: RunFolder, weights: Weights) -> None:
    if isinstance(plan.model.task, Regression) and len(plan.test):
        folder.note(errors=errors_of(plan.model, weights, plan.test))


def untrained(summary: Summary) -> str | None:
    """Why the run has failed, if no device's update was ever usable."""
    for tier, counts in (("edges", summary["edge_verdicts"]), ("devices", summary["verdicts"])):
        if not counts.get("kept") and (counts or tier == "devices"):
            tally = tallied(counts) or "no answer"
            return summary.get("withheld") or f"no device's update reached the model ({tier}: {tally})"
    return None


def _objection(plan: Plan, weights: Weights, scores: FleetScores | None) -> str | None:
    # The server lacks the values of `client.local`, so only the devices can judge such a model.
    if scores and scores.final and (plan.settings.client.local or not len(plan.test)):
        return device_scores.objection(scores, plan)
    held = plan.pools.all_held()
    held = held.none() if plan.start and len(plan.test) else held  # the first model has learnt them
    if len(held) or len(plan.test):
        return objection(plan.model, weights, held, plan.test, has_start=bool(plan.settings.model.start))
    return UNSCORED if scores else None


def _persistence_on_devices(scores: FleetScores, spec: TaskSpec) -> Metrics:
    return without_class_loss(fleet_metrics(scores.final, spec, "persistence"), spec)


def _summary(plan: Plan, folder: RunFolder, scores: FleetScores | None) -> Summary:
    totals, nodes = folder.totals, folder.totals.by_node()
    summary: Summary = {
        "metrics": totals.metrics,
        "public_only": totals.public_only,
        "rounds": totals.rounds,
        "parameters": folder.details.parameters,
        "trained_parameters": plan.model.layout.size,
        "bytes": totals.bytes,
        "seconds": totals.seconds,
        "verdicts": totals.verdicts,
        "edge_verdicts": totals.edge_verdicts,
        "missing": totals.missing(),
        "nodes": nodes,
        "suspects": sorted(name for name, node in nodes.items() if suspicion(node["verdicts"])),
    }
    if folder.details.persistence:
        summary["persistence"] = folder.details.persistence
    if guarantee := folder.details.privacy:
        summary["privacy"] = msgspec.structs.asdict(guarantee) | {"sentence": guarantee.sentence()}
    if len(plan.model.spec.classes) == 2:
        summary["positive"] = plan.model.spec.classes[positive_class(plan.model.spec)]
    if totals.client_metrics:
        summary["client_metrics"] = totals.client_metrics
    if scores:
        spec = plan.model.spec
        if not len(plan.test):
            summary["metrics"] = fleet_metrics(scores.final, spec)
        if shared := summarised(scores, "shared", spec):
            unchanged = _persistence_on_devices(scores, spec)
            summary["device_metrics"] = shared | ({"persistence": unchanged} if unchanged else {})
        if personal := summarised(scores, "personal", spec):
            summary["personal_metrics"] = personal
    return summary
