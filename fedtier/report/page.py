"""A run's page, from top to bottom."""

import json
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from fedtier.common.storage.files import write_atomically
from fedtier.report.device_scores import device_cards, device_tiles
from fedtier.report.fleet import alerts, fleet_size, tree, tree_card, tree_data, verdicts_by_round
from fedtier.report.html.markup import Content, card, document, heading, notice, side_by_side, tag, tiles
from fedtier.report.html.script import SCRIPT
from fedtier.report.quality import curves, further_curves, futility, quality_tiles, weaknesses
from fedtier.report.record import Reader, RunFiles
from fedtier.report.units import counted, duration, size

log = logging.getLogger(__name__)
REPORT_FILE = "report.html"
MOST_WARNINGS = 5


def write_report(run: Path) -> Path:
    """A file that says the same already is left as it is."""
    record = Reader(run).now()
    for warning in record.damage:
        log.warning("%s", warning)
    file, content = run / REPORT_FILE, page(record)
    if not file.is_file() or file.read_bytes() != content:
        write_atomically(file, content, durable=False)
    return file


def page(record: RunFiles, *, live: bool = False) -> bytes:
    """A `live` page asks its server for newer ones."""
    entries, weak = tree(record), weaknesses(record)
    verdicts = verdicts_by_round(record.history.rounds)
    cards = [*weak, *further_curves(record), *filter(None, [verdicts])]
    lower = [side_by_side(*cards[at : at + 2]) for at in range(0, len(cards), 2)]
    lost = f"The run does not answer, so this page is out of date. If it has finished, open its {REPORT_FILE}."
    return document(
        record.name,
        heading(record.name, _subtitle(record), _badge(record, live)),
        tag("p", lost, class_="notice warn", id="lost", hidden="") if live else None,
        *_troubles(record),
        tiles([*quality_tiles(record), *device_tiles(record), *_costs(record)]),
        futility(record),
        *alerts(entries),
        side_by_side(*curves(record)),
        *device_cards(record),
        *lower,
        tree_card(),
        tree_data(entries),
        _settings(record.settings),
        script=SCRIPT,
        live=live,
    ).encode(errors="replace")  # a folder's name can be any bytes


def _subtitle(record: RunFiles) -> str:
    settings, parameters = record.settings, record.details.parameters
    parts = [
        f"preset {settings.get('preset')}",
        fleet_size(record),
        parameters and counted(parameters, "parameter"),
        settings.get("attack.kind") and f"simulated attack: {settings['attack.kind']}",
        f"run {record.run}",
    ]
    return " · ".join(str(part) for part in parts if part)


def _badge(record: RunFiles, live: bool) -> Content:
    if (health := record.health) is None:
        return tag("span", "finished", class_="badge good")
    return tag("span", "live · " * live + health.state, class_="badge bad" if health.stalled else "badge")


def _troubles(record: RunFiles) -> Iterator[Content]:
    warnings = record.damage
    if health := record.health:
        warnings = list(dict.fromkeys(warnings + health.warnings))
        if health.reason:
            yield notice(f"{health.state.capitalize()}: {health.reason}")
        if health.stalled:
            yield notice(f"Stalled: {health.stalled}", tone="bad")
    yield from (notice(f"Warning: {warning}", tone="warn") for warning in warnings[:MOST_WARNINGS])
    if (more := len(warnings) - MOST_WARNINGS) > 0:
        yield notice(f"`fedtier status` has {counted(more, 'more warning')}.", tone="warn")


def _costs(record: RunFiles) -> Iterator[tuple[str, str, str]]:
    history, planned = record.history, record.details.rounds
    done = history.rounds[-1].number if history.rounds else 0
    pace = f"{duration(history.seconds)}, {duration(history.seconds / len(history.rounds))} each" if done else ""
    yield "Rounds", f"{done:,} of {planned:,}" if record.health and planned else f"{done:,}", pace
    for tier in ("device", "edge") if record.settings.get("topology.edges") else ("device",):
        up, down = history.bytes[f"{tier}_up"], history.bytes[f"{tier}_down"]
        yield f"{tier.capitalize()} traffic", size(up + down), f"{size(up)} up, {size(down)} down"


def _settings(settings: dict[str, Any]) -> Content:
    sections: dict[str, list[Content]] = {name: [] for name in ("run", "data", "model", "topology")}
    for key, value in settings.items():
        section, _, name = key.rpartition(".")
        if value not in (None, [], {}) and (section != "attack" or settings.get("attack.kind")):
            text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
            shown = text if len(text) <= 300 else f"{text:.300}…"
            sections.setdefault(section or "run", []).append(tag("div", tag("dt", name), tag("dd", shown)))
    groups = (tag("div", tag("h3", name), tag("dl", *rows)) for name, rows in sections.items() if rows)
    return card("Settings", tag("div", *groups, class_="settings"), note="Paths and unset keys are left out.")
