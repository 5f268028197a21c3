"""The part of a run's page that says what its edges and devices did. The page's script draws the tree from data."""

import math
import re
from collections.abc import Sequence

import msgspec
from markupsafe import Markup

from fedtier.common.aggregation.verdicts import edge_labels, suspicion
from fedtier.common.storage.status import Node
from fedtier.report.history import OUTCOMES, Round, Tally
from fedtier.report.html.charts import Axis, Stack, columns, legend
from fedtier.report.html.markup import Content, card, notice, tag
from fedtier.report.record import RunFiles
from fedtier.report.units import counted

MOST_COLUMNS = 60
MOST_NAMED = 5
MOST_REASONS = 2
HEADS = {"node": "left", "up": "", "down": "", "time": "", "verdicts": "left", "kept": "", "reasons": "left"}


class Entry(msgspec.Struct, array_like=True):
    """A row of the tree. The script takes its fields by position."""

    name: str
    flag: str  # suspect, missing, offline, or none
    up: int
    down: int
    seconds: float  # mean time to answer; 0 if there was none
    outcomes: list[int]  # by OUTCOMES, without zeros at the end
    remark: str
    devices: "list[Entry] | None" = None  # for an edge


def tree(record: RunFiles) -> list[Entry]:
    """The server's children. At each level those come first that need attention."""
    edges, devices = dict(record.history.edges), dict(record.history.devices)
    known = sorted(record.health.nodes if record.health else (), key=lambda node: (node.connected, node.last_contact))
    present = {(node.role, node.name): node for node in known}  # of a name under two parents, the one in use
    for node in present.values():
        (edges if node.role == "edge" else devices).setdefault(node.name, Tally(node.parent))

    below: dict[str, list[Entry]] = {name: [] for name in ("", *edges)}
    for name, tally in devices.items():
        device = _entry(name, tally, present.get(("client", name)), name in record.missing)
        below.setdefault(tally.edge, []).append(device)
    top = below.pop("")
    for name, label in edge_labels(below, devices).items():
        top.append(_entry(label, edges.get(name, Tally("")), present.get(("edge", name)), label in record.missing))
        top[-1].devices = sorted(below[name], key=_urgency)
    return sorted(top, key=_urgency)


def _entry(name: str, tally: Tally, node: Node | None, missing: bool) -> Entry:
    absence = "missing" if missing else "offline" if node and not node.connected else ""
    outcomes = [tally.outcomes.get(outcome, 0) for outcome in OUTCOMES]
    while outcomes and not outcomes[-1]:
        outcomes.pop()
    reasons = sorted((said for said in tally.said if not said.startswith("kept")), key=lambda said: -tally.said[said])
    remarks = [f"{node.problem:.200}"] if node and node.problem else []
    remarks += [f"{tally.said[said]:,}× {said.removeprefix('rejected: '):.200}" for said in reasons[:MOST_REASONS]]
    remarks += [f"{len(reasons) - MOST_REASONS:,} more"] * (len(reasons) > MOST_REASONS)
    flag, mean = "suspect" if suspicion(tally.said) else absence, round(tally.seconds / max(1, tally.answers), 3)
    return Entry(name, flag, tally.up, tally.down, mean, outcomes, "; ".join(remarks))


def _urgency(entry: Entry) -> tuple[object, ...]:
    flagged_below = sum(bool(device.flag) for device in entry.devices or ())
    natural = re.sub(r"\d+", lambda digits: digits[0].zfill(12), entry.name)  # device-9 before device-10
    return entry.flag != "suspect", not entry.flag, -flagged_below, natural


def alerts(entries: Sequence[Entry]) -> list[Content]:
    everyone = [*entries, *(device for entry in entries for device in entry.devices or ())]
    found: list[Content] = []
    for flag, meaning in (("suspect", "Found at fault more often than not"), ("missing", "Missing at the end")):
        if names := [entry.name for entry in everyone if entry.flag == flag]:
            found.append(naming(meaning, names, "bad" if flag == "suspect" else "warn"))
    return found


def naming(meaning: str, names: Sequence[str], tone: str = "warn") -> Content:
    """A notice of the nodes that something is true of, if there are any."""
    more = f" and {len(names) - MOST_NAMED:,} more" * (len(names) > MOST_NAMED)
    listed = ", ".join(f"{name:.64}" for name in names[:MOST_NAMED])
    return notice(f"{meaning}: {listed}{more}.", tone=tone) if names else None


def verdicts_by_round(rounds: Sequence[Round]) -> Content:
    if not rounds:
        return None
    width = math.ceil(len(rounds) / MOST_COLUMNS)
    groups = [rounds[start : start + width] for start in range(0, len(rounds), width)]
    borders = [group[0].number - 0.5 for group in groups] + [rounds[-1].number + 0.5]
    stacks = [
        Stack(outcome, [sum(r.outcomes[outcome] for r in group) / len(group) for group in groups], f"var(--{outcome})")
        for outcome in OUTCOMES
    ]
    note = "What became of the devices' updates." + f" A column is the mean of {width} rounds." * (width > 1)
    return card(
        "Verdicts by round", columns(borders, stacks, Axis("round", whole=True), Axis("updates", whole=True)), note=note
    )


def tree_card() -> Content:
    """The same for every run, so that a live page can keep it, and with it the reader's search and place."""
    tools = tag(
        "div",
        tag("input", type="search", placeholder="Name or reason", aria_label="Search names and reasons"),
        tag("output", class_="note"),
        tag("button", "‹", id="back", aria_label="Previous page"),
        tag("button", "›", id="forth", aria_label="Next page"),
        class_="tools",
    )
    heads = (tag("th", tag("button", name.capitalize()), class_=side, data_key=name) for name, side in HEADS.items())
    table = tag("table", tag("thead", tag("tr", *heads)), tag("tbody"), class_="tree")
    return card(
        "Edges and devices",
        tools,
        tag("div", table, class_="scroll"),
        tag("noscript", "This table needs JavaScript. Its verdicts are also in summary.json."),
        legend((outcome, f"var(--{outcome})", "box") for outcome in OUTCOMES),
        note="Each node's traffic with its parent, and its mean time from request to answer. "
        "Simulated nodes work together, and so share one time.",
        key="fleet",
    )


def tree_data(entries: Sequence[Entry]) -> Content:
    data = msgspec.json.encode({"outcomes": OUTCOMES, "nodes": entries}).decode()
    return tag("script", Markup(data.replace("<", "\\u003c")), type="application/json", id="nodes")


def fleet_size(record: RunFiles) -> str:
    """As planned, unless more have joined."""
    history, settings = record.history, record.settings
    edges = max(len(history.edges), int(settings.get("topology.edges") or 0))
    devices = counted(max(len(history.devices), int(settings.get("topology.devices") or 0)), "device")
    return f"{counted(edges, 'edge')}, {devices}" if edges else devices
