"""The part of a run's page that says how good the final model is at each site and on each device."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from fedtier.report.fleet import naming
from fedtier.report.html.markup import Content, card, table, tag
from fedtier.report.measures import (
    ACCURACY,
    BALANCED,
    LOSS,
    MEASURES,
    R2,
    RMSE,
    Measure,
    as_named,
    has_classes,
    of_fleet,
)
from fedtier.report.record import RunFiles
from fedtier.report.units import counted

MOST_SHOWN, MOST_FOLDED, MOST_OWN = 10, 200, 3
Figures = Mapping[str, Any]


def _measures(record: RunFiles, fleet: Figures) -> list[Measure]:
    """The first is the one to sort by. Unlike balanced accuracy, every device that scored has it."""
    if has_classes(fleet):
        return [ACCURACY, BALANCED]
    if RMSE.key in fleet and record.details.measure == RMSE.key:
        return [RMSE, R2]
    return [LOSS, *as_named(name for name in of_fleet(fleet) if name != LOSS.key)[:MOST_OWN]]


def device_tiles(record: RunFiles) -> Iterator[tuple[str, str, str]]:
    """With no test rows the shared model's figure is the run's own, and has its tile already."""
    shared, personal = record.device_metrics, record.personal_metrics
    for title, found in (
        ("On the devices", {} if record.details.by_devices else shared),
        ("Personal models", personal),
    ):
        if found:
            main = MEASURES[record.details.measure]
            main = main if main.key in found else _measures(record, found)[0]
            yield title, main.phrase(main.of(found)), f"{main.label}, {counted(found['rows'], 'held-out row')}"


def device_cards(record: RunFiles) -> Iterator[Content]:
    shared, personal = record.device_metrics, record.personal_metrics
    if not shared:
        return
    measures = _measures(record, shared)
    head = ["rows", *(m.label for m in measures), *(f"personal {m.label}" for m in measures if personal)]

    def row(name: str, ours: Figures, own: Figures) -> list[Content]:
        figures = [m.phrase(m.of(found)) for found in ([ours, own] if personal else [ours]) for m in measures]
        return [f"{name:.64}", f"{ours['rows']:,}", *figures]

    def rows(level: str) -> list[list[Content]]:
        found, main = shared[level], measures[0]
        values = {name: main.sign * main.of(figures) for name, figures in found.items()}
        order = sorted(found, key=lambda name: -math.inf if math.isnan(values[name]) else values[name])
        return [row(name, found[name], personal.get(level, {}).get(name, {})) for name in order]

    note = "The final model on rows that the devices kept out of training, worst first. A dash stands for too few rows."
    fleet = row("the fleet", shared, personal)
    if shared["sites"]:
        yield card("Scores by site", *_folded(["site", *head], [fleet, *rows("sites")]), note=note)
    devices = _folded(["device", *head], [fleet, *rows("devices")])
    capped = naming("Far above the others, and so capped in the fleet's figures", shared["capped"])
    yield card("Scores by device", *devices, capped, naming("Without scores", list(shared["unscored"])), note=note)


def _folded(head: Sequence[str], rows: Sequence[Sequence[Content]]) -> Iterator[Content]:
    yield table(head, rows[:MOST_SHOWN])
    if rest := rows[MOST_SHOWN:]:
        beyond = tag("p", "The others are in summary.json.", class_="note") if len(rest) > MOST_FOLDED else None
        yield tag("details", tag("summary", f"{len(rest):,} more"), table(head, rest[:MOST_FOLDED]), beyond)
