"""A node's vitals as Prometheus metrics. Every label has a fixed set of values, whatever the fleet and its data."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import get_args, get_type_hints

from prometheus_client import CollectorRegistry, Metric, ProcessCollector, start_http_server
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, InfoMetricFamily, SummaryMetricFamily
from prometheus_client.registry import Collector

from fedtier.common.aggregation.verdicts import Kind
from fedtier.common.errors import InputError
from fedtier.common.protocol.messages import Reply
from fedtier.common.storage.status import Status
from fedtier.link.monitoring.vitals import Vitals

STATES = get_args(get_type_hints(Status)["state"])
REPLIES = get_args(get_type_hints(Reply)["kind"])


def _gauge(name: str, meaning: str, value: float) -> Metric:
    return GaugeMetricFamily(f"fedtier_{name}", meaning, value)


def _by(
    labels: list[str], name: str, meaning: str, values: Mapping[tuple[str, ...], float], *, counter: bool = True
) -> Metric:
    family = (CounterMetricFamily if counter else GaugeMetricFamily)(f"fedtier_{name}", meaning, labels=labels)
    for key, value in values.items():
        family.add_metric(key, value)
    return family


def _of_any_node(vitals: Vitals) -> Iterator[Metric]:
    yield InfoMetricFamily("fedtier_node", "Who this is.", {"node": vitals.name, "role": vitals.role})
    yield _gauge("round", "The last server round that this node has done its part of.", vitals.round)
    yield SummaryMetricFamily("fedtier_round_seconds", "Time for its part of a round.", vitals.timed, vitals.seconds)
    yield _gauge("last_round_seconds", "Time for its part of the last round.", vitals.last_seconds)
    yield _gauge("last_success_timestamp_seconds", "When that ended; 0 before the first.", vitals.last_success)
    links = {"parent": vitals.link, "children": vitals.roster and vitals.roster.grid}
    traffic: dict[tuple[str, ...], float] = {
        (peer, way): size for peer, link in links.items() if link for way, size in vars(link.traffic).items()
    }
    yield _by(["peer", "direction"], "link_bytes", "Frames on its own connections, before TLS.", traffic)
    # A label for each device would have no bound, so each node gives the figure of the devices at and below it.
    scores: dict[tuple[str, ...], float] = {
        (model, name): value for model, found in vitals.device_quality.items() for name, value in found.items()
    }
    if scores:
        meaning = "The final model, on the held-out rows of this device, site or fleet."
        yield _by(["model", "metric"], "device_quality", meaning, scores, counter=False)


def _of_a_child(vitals: Vitals) -> Iterator[Metric]:
    if link := vitals.link:
        yield _gauge("parent_connected", "1 while it has a connection to its parent.", not link.away)
        yield _by([], "parent_connections", "Connections made to a parent.", {(): link.connections})
        yield _by(["kind"], "replies", "Replies to its parent.", {(k,): vitals.replies.get(k, 0) for k in REPLIES})


def _of_a_parent(vitals: Vitals) -> Iterator[Metric]:
    if roster := vitals.roster:
        yield _gauge("children_connected", "Children with a connection.", len(roster.grid.get_node_ids()))
        yield _gauge("children_on_roster", "Children that the next round may ask.", len(roster.members))
        yield _gauge("paused", "1 while a round is below its quorum.", bool(roster.paused))
        counts: dict[tuple[str, ...], float] = {
            (tier, kind): vitals.verdicts.get(tier, {}).get(kind, 0)
            for tier in ("device", "edge")
            for kind in get_args(Kind)
        }
        yield _by(["tier", "kind"], "verdicts", "What became of the requests to devices and edges.", counts)


def _of_a_server(vitals: Vitals) -> Iterator[Metric]:
    if vitals.state and vitals.rounds is not None:
        now = vitals.state()
        yield _by(["state"], "state", "1 for the run's state.", {(s,): s == now for s in STATES}, counter=False)
        yield _gauge("rounds_planned", "server.rounds.", vitals.rounds)
        yield _gauge("model_withheld", "1 once the run has ended with a model not fit to deliver.", vitals.withheld)
        quality: dict[tuple[str, ...], float] = {(name,): value for name, value in vitals.quality.items()}
        yield _by(
            ["metric"], "quality", "On the test rows, or else the devices', in the last round.", quality, counter=False
        )
        if vitals.train_loss is not None:
            yield _gauge("train_loss", "The mean that the devices reported in the last round.", vitals.train_loss)
        yield _by(["link"], "run_bytes", "The whole fleet's messages.", {(k,): n for k, n in vitals.run_bytes.items()})


@dataclass(eq=False)
class _Scrape(Collector):
    vitals: Vitals

    def collect(self) -> Iterator[Metric]:
        for part in (_of_any_node, _of_a_child, _of_a_parent, _of_a_server):
            yield from part(self.vitals)


@contextmanager
def serving(vitals: Vitals, host: str, port: int) -> Iterator[None]:
    registry = CollectorRegistry()
    registry.register(_Scrape(vitals))
    ProcessCollector(registry=registry)
    try:
        server, _ = start_http_server(port, host.strip("[]"), registry)
    except (OSError, UnicodeError):
        raise InputError(
            f"--metrics {host}:{port}: the port is in use, or the address is not this machine's. Choose another."
        ) from None
    try:
        yield
    finally:
        server.shutdown()
        server.server_close()
