"""How a run is doing, judged from its files alone."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

import msgspec

from fedtier.common.errors import InputError
from fedtier.common.privacy.guarantee import Guarantee
from fedtier.common.storage.details import DETAILS_FILE, Details, Metrics
from fedtier.common.storage.names import RUN_FILE
from fedtier.common.storage.status import FILE, FORMAT, Node, Status
from fedtier.common.text import printable
from fedtier.report.files import HistoryLines, Numbered, decode, final_summary, in_use, last_scored, read, reading
from fedtier.report.measures import MEASURES, headline, listed, of_fleet
from fedtier.report.units import number

MINUTE, HOUR, DAY = 60, 3600, 86400
SILENT_AFTER = 15  # seconds without a new status.json
SLOW_AFTER, SLOW_FACTOR = 10 * MINUTE, 10  # a round is stuck beyond both: seconds, and times the mean
EXPIRY_NOTICE = 30 * DAY
DOUBLED_NOTICE = 10 * MINUTE


@dataclass(frozen=True)
class Health:
    """What `status --json` prints."""

    state: str  # a server's; a simulation is training, finished or stopped
    reason: str
    round: int  # rounds done
    rounds: int | None  # None in the moment before a simulation has noted it
    written: float  # the last sign of life, in seconds since 1970
    stalled: str | None  # why
    warnings: list[str]
    nodes: list[Node]
    model: str = ""  # the digest of the model that a server delivers
    measure: str = ""  # the metric that the run is judged by. It and the rest are of the last round, if there is one
    metrics: Metrics = field(default_factory=dict)
    train_loss: float | None = None
    client_metrics: dict[str, float | None] = field(default_factory=dict)
    by_devices: bool = False  # `metrics` are of the devices' held-out rows
    device_metrics: Metrics = field(default_factory=dict)  # the fleet's, once the run has ended
    personal_metrics: Metrics = field(default_factory=dict)
    privacy: Guarantee | None = None


class _Versioned(msgspec.Struct):
    format: int


class _Round(Numbered):
    seconds: float


def examine(run: Path, now: float) -> Health:
    with reading():
        if (run / FILE).exists():
            return _with_scores(_deployed(_read_status(run / FILE), now), run)
        if (run / RUN_FILE).exists():
            return _with_scores(_simulated(run, now), run)
    raise InputError(f"{run} is no RUN: it has neither {FILE} nor run.json. Give the --out of a server or simulation.")


def _with_scores(health: Health, run: Path) -> Health:
    with suppress(InputError):  # a server's state does not depend on these files
        details = read(run / DETAILS_FILE, Details)
        health = replace(health, privacy=details.privacy if details else None)
        if details and (last := last_scored(run)):
            health = replace(health, measure=details.measure, metrics=last.metrics, by_devices=details.by_devices)
            health = replace(health, train_loss=last.train_loss, client_metrics=last.client_metrics)
            if ended := final_summary(run, details.rounds or 0):
                health = replace(
                    health,
                    metrics=ended.metrics or last.metrics,
                    device_metrics=of_fleet(ended.device_metrics),
                    personal_metrics=of_fleet(ended.personal_metrics),
                    privacy=ended.privacy or details.privacy,
                )
    return health


def _read_status(file: Path) -> Status:
    content = file.read_bytes()
    if (version := decode(file, content, _Versioned).format) != FORMAT:
        raise InputError(f"{file} has format {version}, and this release reads {FORMAT}. Use the server's release.")
    return decode(file, content, Status)


def _deployed(status: Status, now: float) -> Health:
    nodes = sorted(status.nodes, key=lambda node: (node.role == "client", node.name, node.parent))
    warnings = [*status.warnings, *_expiries(status, now), *_doubles(status)]
    stalled = _stall(status, now)
    return Health(
        status.state, status.reason, status.round, status.rounds, status.written, stalled, warnings, nodes, status.model
    )


def _stall(status: Status, now: float) -> str | None:
    if status.state == "finished":
        return None
    if status.state == "stopped":
        return "the server stopped before it had written the results. Start it again."
    if now - status.written > SILENT_AFTER:
        return f"the server has not written {FILE} for {_span(now - status.written)}. If it is down, start it again."
    if status.state == "paused":
        return "the run is paused until enough nodes answer."
    return _stuck(status.round, now - status.since, status.round_seconds) if status.state == "training" else None


def _stuck(done: int, taken: float, mean: float) -> str | None:
    if taken <= max(SLOW_AFTER, SLOW_FACTOR * mean):
        return None
    return f"round {done + 1} has taken {_span(taken)}" + (f", against a mean of {_span(mean)}." if done else ".")


def _expiries(status: Status, now: float) -> Iterator[str]:
    # Of a name under two parents, the latest contact shows the certificate in use.
    latest = {(node.name, node.role): node for node in sorted(status.nodes, key=lambda node: node.last_contact)}
    holders = [("the server", status.expires, "--renew-server")]
    holders += [(n.name, n.expires, f"{n.name} --role {n.role} --out DIR --renew") for _, n in sorted(latest.items())]
    for name, expires, options in holders:
        if expires is not None and expires - now <= EXPIRY_NOTICE:
            when = f"expired {_span(now - expires)} ago" if expires < now else f"expires in {_span(expires - now)}"
            yield f"the certificate of {name} {when}. Renew it with `fedtier enrol FLEET {options}`."


def _doubles(status: Status) -> Iterator[str]:
    parents, doubled = defaultdict(set), set()
    for node in status.nodes:
        if node.connected:
            parents[node.name, node.role].add(node.parent or "server")
        if node.doubled is not None and status.written - node.doubled <= DOUBLED_NOTICE:
            doubled.add((node.name, node.role))
    for name, role in sorted(doubled | {key for key, under in parents.items() if len(under) > 1}):
        under = sorted(parents[name, role])
        where = f", under {' and '.join(under)}" if len(under) > 1 else ""
        yield (
            f"{name} has two live holders{where}. Enrol each machine under its own name; "
            f"if one is not yours, run `fedtier revoke FLEET {name}`."
        )


def _simulated(run: Path, now: float) -> Health:
    # In this order, or a run that ends meanwhile would seem stopped, or to have lost its last round.
    alive, rounds = in_use(run), (read(run / DETAILS_FILE, Details) or Details()).rounds
    ended, history = final_summary(run, rounds or 0), HistoryLines(run, _Round)
    lines = list(history.new())
    done, warnings = lines[-1].round if lines else 0, history.damage(ended)
    files = (run / RUN_FILE, run / DETAILS_FILE, history.file)
    written = max(file.stat().st_mtime for file in files if file.exists())
    if ended and (rounds or ended.rounds >= done):
        return Health("finished", "", ended.rounds, ended.rounds, written, None, warnings, [])
    if not alive:
        stalled = "the simulation is not running. The same command resumes it."
        return Health("stopped", "", done, rounds, written, stalled, warnings, [])
    mean = sum(line.seconds for line in lines) / max(len(lines), 1)
    return Health("training", "", done, rounds, written, _stuck(done, now - written, mean), warnings, [])


def _span(seconds: float) -> str:
    for size, unit in ((DAY, "days"), (HOUR, "h"), (MINUTE, "min")):
        if seconds >= 2 * size:
            return f"{seconds / size:.0f} {unit}"
    return f"{max(seconds, 0):.0f} s"


def _model(node: Node, ours: str) -> str:
    if node.model is None:
        return "unknown" if node.role == "client" else ""
    return f"{node.model} (this run)" if ours and node.model == ours else node.model or "none"


def _table(nodes: list[Node], ours: str, now: float) -> list[str]:
    rows = [("node", "role", "parent", "connected", "last contact", "model", "problem")]
    for node in nodes:
        role, contact = node.role.replace("client", "device"), f"{_span(now - node.last_contact)} ago"
        parent = printable(node.parent) or "server"
        connected = "yes" if node.connected else "no"
        rows.append((node.name, role, parent, connected, contact, _model(node, ours), node.problem))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip(" ") for row in rows]


def describe(health: Health, now: float) -> str:
    def scored(metrics: Metrics) -> str:
        return headline(metrics, MEASURES[health.measure]) if metrics else ""

    facts = [
        ("state", f"{health.state}: {health.reason}" if health.reason else health.state),
        ("rounds", f"{health.round} done" if health.rounds is None else f"{health.round} of {health.rounds} done"),
        ("test", "" if health.by_devices else scored(health.metrics)),
        ("held out", scored(health.metrics if health.by_devices else health.device_metrics)),
        ("personal", scored(health.personal_metrics)),
        ("training", "" if health.train_loss is None else f"loss {number(health.train_loss)}"),
        ("clients", listed(health.client_metrics)),
        ("privacy", health.privacy.sentence() if health.privacy else ""),
        ("updated", f"{_span(now - health.written)} ago"),
        ("model", health.model),
        ("stalled", health.stalled),
        *(("warning", warning) for warning in health.warnings),
    ]
    lines = [f"{label:<9}{text}" for label, text in facts if text]
    if health.nodes:
        lines += ["", *_table(health.nodes, health.model, now)]
    return "\n".join(map(printable, lines))
