"""The server's side of the scores that devices give on rows of their own."""

import functools
from collections.abc import Callable, Iterable, Mapping

import msgspec

from fedtier.common.compression.update import Weights
from fedtier.common.config.settings import Settings
from fedtier.common.model.alarms import alarm_share
from fedtier.common.protocol.messages import RoundId, pack, unpack
from fedtier.common.protocol.scores import DeviceScores, Parts, credited, read_scores, reported, total_of
from fedtier.common.storage.names import RunKey
from fedtier.common.task.spec import TaskSpec
from fedtier.common.task.sums import ACTUAL, FEWEST_ROWS, Sums, added, metrics_of
from fedtier.common.task.supervised import Metrics
from fedtier.link.flower.poll import Poll, drive
from fedtier.link.flower.queries import gather
from fedtier.server import device_gate
from fedtier.server.folder import RunFolder
from fedtier.server.plan import Plan
from fedtier.server.strategy import ServerStrategy

HOLDOUT, MOST_HOLDOUT = 0.2, 0.5  # by default
BY_CLASS_METRICS = ("recall", "precision", "balanced_accuracy")
UNSCORED = (
    f"no device could score it, which takes {FEWEST_ROWS} held-out rows or an `evaluate` in your own client. "
    "Raise client.holdout, give data.test, or set client.holdout = 0 to deliver a model unscored"
)


class FleetScores(msgspec.Struct):
    """What the devices said after the last round, as the checkpoint keeps it. Each dict is by device."""

    rounds: int
    final: dict[str, DeviceScores]
    sites: dict[str, str]  # the edge that passed each on
    unscored: dict[str, str]  # why
    first: dict[str, DeviceScores] = {}  # of the model that training began with, if the gate needs them
    public_only: dict[str, DeviceScores] = {}


def with_holdout(plan: Plan) -> Settings:
    """The settings as the fleet is told them. Only the server knows whether there are test rows."""
    settings, client = plan.settings, plan.settings.client
    scores = not len(plan.test) and not settings.privacy.is_on
    if client.holdout is None and (client.personalise or client.local or alarm_share(settings) or scores):
        share = HOLDOUT
        if plan.has_device_tests:
            share /= 2  # only the steering half is needed
        elif 0 < share * plan.device_rows < FEWEST_ROWS:  # or few devices could score, and perhaps none
            share = min(MOST_HOLDOUT, (FEWEST_ROWS + 1) / plan.device_rows)
        return settings.with_values({"client.holdout": share})
    return settings


def fleet_scores(
    strategy: ServerStrategy,
    plan: Plan,
    folder: RunFolder,
    roster: Mapping[str, int],
    complete: Callable[[Poll], None],
    public_only: Callable[[], Weights | None],
) -> FleetScores | None:
    """Ask the devices for their scores, once per end of a run. None if they hold out no rows, or are private."""
    if plan.settings.privacy.is_on:
        return None
    rounds, edges, spec = folder.totals.rounds, bool(plan.settings.topology.edges), plan.model.spec
    if (saved := folder.store.get(RunKey.SCORES)) and (scores := unpack(saved, FleetScores)).rounds == rounds:
        return scores
    holdout, own_clients = with_holdout(plan).client.holdout, plan.own.client or plan.settings.client.source
    # Users' own clients hold out what they like. Release 0.1 did not ask them, and its fleet may be gone by now.
    if not (holdout or plan.has_device_tests or (holdout is None and own_clients and not folder.released)):
        return None

    def ask(weights: Weights | None) -> FleetScores:
        children = strategy.for_scoring(RoundId(rounds), weights)
        read, slow = functools.partial(read_scores, spec=spec, edge=edges), plan.settings.client.personalise
        found = drive(gather(children, roster, read, slow=slow and weights is None), complete)
        # If two edges pass on the same device's scores, the edge that it last trained under counts.
        passed = [(edge, name, each) for edge, devices in found.values.items() for name, each in devices.items()]
        passed.sort(key=lambda one: (one[1], folder.totals.edges.get(one[1]) == one[0]))
        final, sites = {name: each for _, name, each in passed}, {name: edge for edge, name, _ in passed if edges}
        said = {v.node: v.reason or v.verdict for v in (found.below if edges else found.verdicts)}
        unscored = dict.fromkeys(folder.totals.nodes, "missing") | said
        return FleetScores(rounds, final, sites, {name: unscored[name] for name in sorted(unscored.keys() - final)})

    scores = ask(None)
    if (plan.settings.client.local or not len(plan.test)) and (total := total_of(scores.final, "shared")):
        if plan.settings.model.start or not device_gate.can_tell_guessing(total):
            scores.first = ask(plan.model.initial).final
        if not len(plan.test) and (weights := public_only()):
            scores.public_only = ask(weights).final
    folder.store.put(RunKey.SCORES, pack(scores))
    folder.store.commit()
    return scores


def objection(scores: FleetScores, plan: Plan) -> str | None:
    """Under `client.local` the shared model is incomplete, so the devices' personal models are judged."""

    def judged(one: DeviceScores) -> Parts:
        return one.personal if plan.settings.client.local and one.personal.reported else one.shared

    ours, first = ({name: judged(one) for name, one in found.items()} for found in (scores.final, scores.first))
    return device_gate.objection(ours, first, has_start=bool(plan.settings.model.start))


def fleet_metrics(devices: Mapping[str, DeviceScores], spec: TaskSpec, model: str = "shared") -> Metrics:
    return metrics_of(total_of(devices, model), spec)


def summarised(scores: FleetScores, model: str, spec: TaskSpec) -> Metrics:
    """The fleet's metrics of the `shared` or the `personal` model, with its sites and devices beneath."""
    if not (claimed := reported(scores.final, model)):
        return {}
    counted, by_site = credited(claimed), dict[str, list[Sums]]()
    for name in sorted(counted.keys() & scores.sites):
        by_site.setdefault(scores.sites[name], []).append(counted[name])

    def together(parts: Iterable[Sums], *, fleet: bool = False) -> Metrics:
        metrics = metrics_of(total := added(parts), spec) | {"rows": round(total.rows)}
        # From the other classes' figures and the accuracy, a reader could work out those of a class's few rows.
        if not fleet and any(0 < rows < FEWEST_ROWS for rows in total.counts.get(ACTUAL, ())):
            return {name: value for name, value in metrics.items() if name not in BY_CLASS_METRICS}
        return metrics

    # A device's own names for its metrics are shown only if the fleet shares them.
    own = {name: msgspec.structs.replace(sums, totals=_among(sums, counted[name])) for name, sums in claimed.items()}
    return together(counted.values(), fleet=True) | {
        "sites": {site: together(parts) for site, parts in sorted(by_site.items())},
        "devices": {
            name: together([sums]) | ({"site": scores.sites[name]} if name in scores.sites else {})
            for name, sums in own.items()
        },
        "capped": [
            name
            for name, sums in own.items()
            if (sums.rows, sums.totals) != (counted[name].rows, _among(counted[name], sums))
        ],
        "unscored": scores.unscored,
    }


def _among(sums: Sums, other: Sums) -> dict[str, float]:
    return {name: total for name, total in sums.totals.items() if name in other.totals}
