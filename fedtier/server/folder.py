"""The RUN folder: what it was made with, its checkpoint, and the files that users read."""

import json
import logging
import os
import secrets
from collections import Counter
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Self

import msgspec

from fedtier.common.details import DETAILS_FILE, Details
from fedtier.common.errors import InputError
from fedtier.common.files import as_json, names_in, write_atomically, writing
from fedtier.common.metrics import Metrics
from fedtier.common.saved import MODEL_FILE, note_code
from fedtier.common.settings import FREE_KEYS
from fedtier.common.store import Checkpoint
from fedtier.common.verdicts import Verdict, untimed, worded
from fedtier.report.files import marked_in_use
from fedtier.report.page import write_report
from fedtier.server.plan import Plan

log = logging.getLogger(__name__)
FORMAT = 1
CHECKPOINT = "checkpoint.sqlite"
MOST_REASONS = 12  # counted apart for one node; a node can make up any number
LINKS = ("device_up", "device_down", "edge_up", "edge_down")


class Totals(msgspec.Struct):
    """Of the rounds that are committed."""

    rounds: int = 0
    seconds: float = 0.0
    bytes: dict[str, int] = msgspec.field(default_factory=lambda: dict.fromkeys(LINKS, 0))
    verdicts: dict[str, int] = msgspec.field(default_factory=dict)  # on devices
    edge_verdicts: dict[str, int] = msgspec.field(default_factory=dict)
    metrics: Metrics = msgspec.field(default_factory=dict)  # after the last
    public_only: Metrics | None = None  # of a model trained on the public rows alone
    history_length: int = 0  # in bytes; a line beyond it belongs to a round that was never committed
    absent: set[str] = msgspec.field(default_factory=set)  # did not answer when last asked
    edges: dict[str, str] = msgspec.field(default_factory=dict)  # through which each device last answered
    nodes: dict[str, dict[str, int]] = msgspec.field(default_factory=dict)  # by node, how often each verdict fell

    def count(self, edges: list[Verdict], devices: list[Verdict]) -> None:
        self.verdicts = dict(Counter(self.verdicts) + Counter(verdict.verdict for verdict in devices))
        self.edge_verdicts = dict(Counter(self.edge_verdicts) + Counter(verdict.verdict for verdict in edges))
        for verdict in edges + devices:
            tally = self.nodes.setdefault(verdict.node, {})
            said = worded(verdict.verdict, verdict.reason)
            said = said if said in tally or len(tally) < MOST_REASONS else verdict.verdict
            tally[said] = tally.get(said, 0) + 1
        # A device that has moved may be missed by one edge in the round in which it answers another.
        for verdict in sorted(edges + devices, key=lambda v: (v.edge_round, v.verdict not in ("missing", "failed"))):
            if verdict.verdict not in ("missing", "failed"):
                self.absent.discard(verdict.node)
                self.edges[verdict.node] = verdict.edge
            elif self.edges.get(verdict.node, verdict.edge) == verdict.edge:
                self.absent.add(verdict.node)

    def by_node(self) -> dict[str, dict[str, object]]:
        """Every node's verdicts and, for an edge, the sum of its devices'."""
        below: dict[str, Counter[str]] = {}
        for device, edge in self.edges.items():
            below.setdefault(edge, Counter()).update(self.nodes[device])
        found: dict[str, dict[str, object]] = {name: {"verdicts": self.nodes[name]} for name in sorted(self.nodes)}
        for name, entry in found.items():
            entry |= {"edge": self.edges[name]} if self.edges.get(name) else {}
            entry |= {"devices": dict(below[name])} if name in below else {}
        return found

    def missing(self) -> list[str]:
        """The nodes that were absent at the end, and the devices cut off with them."""
        return sorted(self.absent | {device for device, edge in self.edges.items() if edge in self.absent})


def identity(plan: Plan) -> dict[str, Any]:
    """What makes two starts the same run."""
    settings = {key: value for key, value in plan.settings.without_paths().flattened().items() if key not in FREE_KEYS}
    return {"settings": settings, "fingerprints": plan.fingerprints}


def _details(plan: Plan) -> Details:
    task = plan.model.task
    return Details(
        settings={key: value for key, value in plan.settings.flattened().items() if key in FREE_KEYS},
        parameters=plan.model.layout.total,
        label=task.schema.label,
        measure="rmse" if not task.classes else "balanced_accuracy" if task.shares else "accuracy",
        public_rows=sum(map(len, plan.pools.parts)),
        test_rows=len(plan.test),
    )


def _traffic(verdicts: list[Verdict]) -> tuple[int, int]:
    return sum(verdict.bytes_up for verdict in verdicts), sum(verdict.bytes_down for verdict in verdicts)


class RunFolder:
    """Open for one process at a time."""

    def __init__(self, path: Path, plan: Plan) -> None:
        self.path = path
        _claim(path)
        self.store = Checkpoint(path / CHECKPOINT, bulk=True)
        with ExitStack() as opened:
            opened.callback(self.store.close)
            self.run, self._code = self._identify(plan), plan.code
            saved = self.store.get("totals")
            self.totals = msgspec.json.decode(saved, type=Totals) if saved else Totals()
            if self.totals.rounds > plan.settings.server.rounds:
                raise InputError(
                    f"{path} has {self.totals.rounds} rounds, more than server.rounds = {plan.settings.server.rounds}. "
                    "Raise that, or choose another --out."
                )
            with writing(path):
                history = path / "history.jsonl"
                if history.exists() and history.stat().st_size > self.totals.history_length:
                    os.truncate(history, self.totals.history_length)
                opened.enter_context(marked_in_use(path))
            self.details = _details(plan)
            self.note(public_only=self.totals.public_only)
            self._opened = opened.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._opened.close()

    def _identify(self, plan: Plan) -> str:
        file, now = self.path / "run.json", identity(plan)
        if not file.exists():
            if self.store.get("totals"):
                raise InputError(
                    f"{file} is gone, so nothing says what made this run. Restore it, or choose another --out."
                )
            write_atomically(file, as_json({"format": FORMAT, "id": secrets.token_hex(4), **now}))
        try:
            made = json.loads(file.read_bytes())
            if made["format"] != FORMAT:
                raise InputError(
                    f"{self.path} has format {made['format']}, and this release reads {FORMAT}. Upgrade fedtier."
                )
            run, settings, fingerprints = str(made["id"]), dict(made["settings"]), dict(made["fingerprints"])
        except (json.JSONDecodeError, UnicodeDecodeError, KeyError, TypeError) as error:
            raise InputError(f"{file} is damaged: {error!r}. Restore it, or choose another --out.") from None
        # A setting that a later release adds is not in the file.
        differences = [
            f"{k} was {was!r} and is {now['settings'][k]!r}"
            for k, was in settings.items()
            if was != now["settings"].get(k, was)
        ]
        differences = differences or [
            f"the {k} differ" for k, v in plan.fingerprints.items() if fingerprints.get(k) != v
        ]
        if differences:
            raise InputError(
                f"{self.path} holds another run: {'; '.join(differences)}. Undo that, or choose another --out."
            )
        return run

    def note(self, **news: object) -> None:
        """Change fields of details.json. Every start writes it anew."""
        self.details = msgspec.structs.replace(self.details, **news)
        write_atomically(self.path / DETAILS_FILE, as_json(self.details), durable=False)

    def commit(self, metrics: Metrics, seconds: float, edges: list[Verdict], devices: list[Verdict]) -> None:
        """End a round: add its line to the history, then make the store's changes last."""
        totals, history = self.totals, self.path / "history.jsonl"
        traffic = dict(zip(LINKS, (*_traffic(devices), *_traffic(edges)), strict=True))
        line = {
            "round": totals.rounds + 1,
            "metrics": metrics,
            "bytes": traffic,
            "seconds": seconds,
            "verdicts": untimed(edges + devices),
            "node_seconds": [round(verdict.seconds, 4) for verdict in edges + devices],
        }
        with writing(history), history.open("ab") as file:
            file.write(msgspec.json.encode(line) + b"\n")
            file.flush()
            os.fsync(file.fileno())
            totals.history_length = os.fstat(file.fileno()).st_size
        totals.rounds, totals.seconds = totals.rounds + 1, totals.seconds + seconds
        totals.bytes = {link: totals.bytes[link] + traffic[link] for link in LINKS}
        totals.metrics = metrics
        totals.count(edges, devices)
        self.store.put("totals", msgspec.json.encode(totals))
        self.store.commit()

    def finish(self, model: bytes, summary: dict[str, Any]) -> None:
        """Write the results, unless they are there already."""
        note_code(self.path, self._code)
        for name, content in (
            (MODEL_FILE, model),
            ("summary.json", as_json(summary)),
        ):
            if not (self.path / name).exists() or (self.path / name).read_bytes() != content:
                write_atomically(self.path / name, content)
        try:
            write_report(self.path)
        except InputError as error:  # the fleet must still get its model
            log.warning("no page was written: %s", error)


def _claim(path: Path) -> None:
    try:
        path.mkdir(parents=True, exist_ok=True)
        present = names_in(path)
    except OSError as error:
        raise InputError(f"--out {path}: {error.strerror}. Choose a folder that can be written.") from None
    if present and CHECKPOINT not in present:
        raise InputError(f"--out {path} holds files but no {CHECKPOINT} to resume from. Choose a new or empty folder.")
