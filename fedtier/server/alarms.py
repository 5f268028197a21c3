"""The server's part in alarms: the thresholds, what they raise on the test rows, and the curve for the page."""

import logging
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

import numpy as np

from fedtier.common.compression.update import Weights
from fedtier.common.model.alarms import (
    alarm_share,
    histograms,
    normal_in,
    out_of_line,
    own_threshold,
    scores_of,
    threshold_from,
)
from fedtier.common.model.metrics import evaluate
from fedtier.common.protocol.scores import Parts, reported
from fedtier.common.storage.details import Curve
from fedtier.common.task.ranges import areas_of, ranking_of
from fedtier.common.task.ranking import PR_AUC, positive_class
from fedtier.common.task.sums import FEWEST_ROWS, Sums, pooled
from fedtier.common.task.supervised import Metrics
from fedtier.common.text import first_few, printable
from fedtier.server.device_scores import FleetScores
from fedtier.server.folder import RunFolder
from fedtier.server.plan import Plan

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Thresholds:
    fleet: float  # which is stored with the run's model
    devices: Mapping[str, float] = field(default_factory=dict)  # of those that have their own


def thresholds_for(
    plan: Plan, weights: Weights, scores: FleetScores | None, suspects: Collection[str]
) -> Thresholds | None:
    """The thresholds come from the devices' held-out rows or, failing those, from the held public rows."""
    if not (share := alarm_share(plan.settings)):
        return None

    def held_out(parts: Parts) -> list[Sums]:
        return [sums for sums in (parts.steering, None if plan.has_device_tests else parts.reported) if sums]

    spec, final = plan.model.spec, scores.final if scores else {}
    devices = {name: normal_in(parts, spec) for name, one in final.items() if (parts := held_out(one.shared))}
    fleet = threshold_from(pooled(_believed(devices, suspects, share)), spec, share)
    if fleet is None and len(held := plan.pools.all_held()):
        scored = scores_of(plan.model, weights, held)
        public = scored and Sums(len(held), {}, {}, histograms(scored))
        fleet = threshold_from(normal_in([public], spec), spec, share)
    if fleet is None:
        log.warning("no rows were held out, so the model has no threshold. Raise client.holdout, or give data.public")
        return None
    own = {name: own_threshold(sums, spec, share, fleet) for name, sums in devices.items() if spec.anomaly}
    return Thresholds(fleet, {name: threshold for name, threshold in sorted(own.items()) if threshold is not None})


def _believed(devices: Mapping[str, Sums], suspects: Collection[str], share: float) -> Mapping[str, Sums]:
    """The devices whose rows the fleet's threshold is set by."""
    trusted = {name: sums for name, sums in devices.items() if name not in suspects} or devices
    if odd := out_of_line(trusted, share):
        log.warning(
            "the held-out rows of %s score far higher than those of the other devices, so the fleet's threshold leaves "
            "them out. Either they have faults, which their own thresholds will miss, or they measure "
            "something else",
            first_few([printable(name) for name in odd]),
        )
    return {name: trusted[name] for name in trusted.keys() - odd}


def tested_under(thresholds: Thresholds, plan: Plan, weights: Weights) -> Metrics:
    """The test metrics when each row is judged by its device's threshold, or else by the fleet's."""
    each = np.full(len(plan.test), thresholds.fleet)
    for name, rows in plan.test_owners.items():
        each[rows] = thresholds.devices.get(name, thresholds.fleet)
    return evaluate(plan.model, weights, plan.test, each if thresholds.devices else thresholds.fleet)


def note_curve(plan: Plan, folder: RunFolder, weights: Weights, scores: FleetScores | None) -> None:
    """Note the precision-recall curve for the page, on the same rows as the run's `metrics`."""
    spec = plan.model.spec
    if len(plan.test) and (scored := scores_of(plan.model, weights, plan.test)):
        ranking = scored.ranking
    elif not len(plan.test) and scores and (total := pooled(reported(scores.final, "shared"))):
        if PR_AUC not in areas_of(*total.by_label, FEWEST_ROWS):
            return
        ranking = ranking_of(*total.by_label)
    else:
        return
    if ranking.areas():
        share = float(ranking.positives.sum() / (ranking.positives + ranking.negatives).sum())
        positive = "anomaly" if spec.anomaly else spec.classes[positive_class(spec)]
        folder.note(curve=Curve(positive, share, ranking.curve()))
