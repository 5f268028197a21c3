"""A run's history summed by round and by node. It reads each line once, so it can follow a run as it goes."""

from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from fedtier.common.aggregation.verdicts import OUTRANKED, worded
from fedtier.common.storage.details import Metrics
from fedtier.report.files import HistoryLines, Scored

# The verdicts, and apart from other rejections the one that finds no fault.
OUTCOMES = ("kept", "outranked", "rejected", "malformed", "abstained", "failed", "missing")


class _Verdict(msgspec.Struct, gc=False):
    """A verdict without the wire's limits on length, which a name from the user's files may exceed."""

    node: str
    verdict: str
    reason: str = ""
    edge: str = ""
    bytes_up: int = 0
    bytes_down: int = 0


class _Line(Scored):
    bytes: dict[str, int]
    seconds: float
    verdicts: list[_Verdict]
    node_seconds: tuple[float, ...] = ()


@dataclass(frozen=True)
class Round:
    number: int
    metrics: Metrics  # on the test rows
    train_loss: float | None
    client_metrics: dict[str, float | None]
    sent: int  # bytes on all links, from the start to this round's end
    outcomes: Counter[str]  # of the devices


@dataclass(slots=True)
class Tally:
    """One node's traffic, times and verdicts over the whole run."""

    edge: str  # through which it last answered; empty for the server's own children
    up: int = 0
    down: int = 0
    seconds: float = 0.0
    answers: int = 0  # that were timed
    outcomes: dict[str, int] = field(default_factory=dict)
    said: dict[str, int] = field(default_factory=dict)  # verdicts with their reasons


class History:
    def __init__(self, run: Path, *, tiered: bool) -> None:
        self.lines, self._tiered = HistoryLines(run, _Line), tiered
        self.rounds: list[Round] = []
        self.edges: dict[str, Tally] = {}
        self.devices: dict[str, Tally] = {}
        self.bytes: Counter[str] = Counter()  # by link
        self.seconds = 0.0

    def catch_up(self) -> None:
        for line in self.lines.new():
            self._add(line)

    def _add(self, line: _Line) -> None:
        outcomes: Counter[str] = Counter()
        times = line.node_seconds + (0.0,) * (len(line.verdicts) - len(line.node_seconds))
        for verdict, seconds in zip(line.verdicts, times, strict=False):
            nodes = self.edges if self._tiered and not verdict.edge else self.devices
            tally = nodes.get(verdict.node) or nodes.setdefault(verdict.node, Tally(verdict.edge))
            outcome = "outranked" if verdict.reason == OUTRANKED else verdict.verdict
            said = worded(verdict.verdict, verdict.reason)
            tally.up += verdict.bytes_up
            tally.down += verdict.bytes_down
            tally.seconds += seconds
            tally.answers += seconds > 0
            tally.outcomes[outcome] = tally.outcomes.get(outcome, 0) + 1
            tally.said[said] = tally.said.get(said, 0) + 1
            if outcome != "missing":
                tally.edge = verdict.edge
            if nodes is self.devices:
                outcomes[outcome] += 1
        self.bytes.update(line.bytes)
        self.seconds += line.seconds
        self.rounds.append(
            Round(line.round, line.metrics, line.train_loss, line.client_metrics, self.bytes.total(), outcomes)
        )
