"""The part of a run's page that says how good the model is."""

import math
from collections.abc import Iterator

import msgspec

from fedtier.common.storage.details import Errors
from fedtier.report.history import Scores
from fedtier.report.html.charts import (
    COLOURS,
    GREY,
    Axis,
    Bar,
    Level,
    Ribbon,
    Series,
    Stack,
    bars,
    columns,
    legend,
    lines,
)
from fedtier.report.html.markup import Content, card, notice, tag
from fedtier.report.measures import ACCURACY, BALANCED, MEASURES, RMSE, Measure
from fedtier.report.record import RunFiles
from fedtier.report.units import counted, number, percent, size

PUBLIC = "public rows alone"
MOST_CLASSES = 20
FEW_CLASSES = 4  # which leave room for their precision


def _score(measure: Measure, scores: Scores | None) -> float:
    return measure.of(msgspec.structs.asdict(scores or Scores()))


def _last(record: RunFiles) -> Scores | None:
    return record.history.rounds[-1].scores if record.history.rounds else None


def quality_tiles(record: RunFiles) -> Iterator[tuple[str, str, str]]:
    measure, last = MEASURES[record.details.measure], _last(record)
    if last and measure is RMSE:
        yield "RMSE", number(last.rmse), f"R² {number(last.r2)}, MAE {number(last.mae)}"
    elif last:
        other = ACCURACY if measure is BALANCED else BALANCED
        yield measure.title, measure.phrase(_score(measure, last)), f"{other.label} {other.phrase(_score(other, last))}"
    if record.public_only:
        rows = counted(record.details.public_rows, "row")
        yield PUBLIC.capitalize(), measure.phrase(_score(measure, record.public_only)), f"{rows}, no federation"
    if last and last.attack_success is not None:
        yield "Backdoor succeeds", percent(last.attack_success), "of test rows with the trigger"


def futility(record: RunFiles) -> Content:
    """A warning, if the finished run gained nothing."""
    measure = MEASURES[record.details.measure]
    fleet, alone = _score(measure, _last(record)), _score(measure, record.public_only)
    if record.health or math.isnan(alone) or measure.sign * (fleet - alone) > 0:
        return None
    scores = f"{measure.label} {measure.phrase(fleet)} against {measure.phrase(alone)}"
    return notice(f"In this run, federation does not beat the {PUBLIC}: {scores}.", tone="warn")


def curves(record: RunFiles) -> list[Content]:
    measure, rounds = MEASURES[record.details.measure], record.history.rounds
    y, levels = Axis(measure.label, measure.phrase), [Level(PUBLIC, _score(measure, record.public_only), COLOURS[1])]
    by_round = [Series("the fleet", [(r.number, _score(measure, r.scores)) for r in rounds])]
    if backdoor := [(r.number, r.scores.attack_success) for r in rounds if r.scores.attack_success is not None]:
        by_round.append(Series("backdoor succeeds", backdoor, "var(--bad)"))
    by_bytes = [Series("the fleet", [(r.sent, _score(measure, r.scores)) for r in rounds])]
    rows = counted(record.details.test_rows, "test row") if record.details.test_rows else "the test rows"
    return [
        card(
            f"{measure.title} by round",
            lines(by_round, Axis("round", whole=True), y, levels),
            note=f"On {rows}.{' Lower is better.' * (measure.sign < 0)}",
        ),
        card(
            f"{measure.title} by traffic",
            lines(by_bytes, Axis("sent so far", size, zero=True), y, levels),
            note="Every message on every link, up and down.",
        ),
    ]


def weaknesses(record: RunFiles) -> list[Content]:
    """Recall by class, or a regression's errors."""
    if (last := _last(record)) and last.recall:
        return [_recall(last, record.public_only or Scores())]
    return _errors(record.details.errors, record.details.label) if record.details.errors else []


def _by_class(fleet: dict[str, float], alone: dict[str, float]) -> list[Bar]:
    return [
        Bar(name, fleet[name], percent(fleet[name]), alone.get(name)) for name in sorted(fleet, key=fleet.__getitem__)
    ]


def _recall(fleet: Scores, alone: Scores) -> Content:
    rows = _by_class(fleet.recall, alone.recall)
    key = legend([("the fleet", COLOURS[0], "box"), *[(PUBLIC, "var(--ink)", "tick")] * bool(alone.recall)])
    rest = rows[MOST_CLASSES:]
    more = tag("details", tag("summary", f"{len(rest):,} more"), bars(rest)) if rest else None
    note = "The share of each class's test rows that the model gets right, lowest first."
    precision = (
        [
            tag("h3", "Precision"),
            tag("p", "How often it is right when it names that class.", class_="note"),
            bars(_by_class(fleet.precision, alone.precision)),
        ]
        if 0 < len(fleet.precision) <= FEW_CLASSES
        else []
    )
    return card("Recall by class", bars(rows[:MOST_CLASSES]), more, key, *precision, note=note)


def _errors(errors: Errors, label: str) -> list[Content]:
    bands = errors.bands
    series = [
        Series("perfect", [(band.label, band.label) for band in bands], GREY, dashed=True),
        Series("median", [(band.label, band.predicted[2]) for band in bands], COLOURS[0]),
    ]
    ribbons = [
        Ribbon(name, [(band.label, band.predicted[low], band.predicted[-1 - low]) for band in bands], colour)
        for low, name, colour in ((0, "90% of rows", COLOURS[5]), (1, "50% of rows", COLOURS[0]))
    ]
    histogram = [Stack("test rows", errors.counts, COLOURS[0])]
    return [
        card(
            "Predicted against true",
            lines(series, Axis(f"true {label:.40}"), Axis("predicted"), ribbons=ribbons),
            note=f"The test rows in {counted(len(bands), 'group')} by their true value.",
        ),
        card(
            "Errors",
            columns(errors.borders, histogram, Axis("predicted minus true"), Axis("rows", whole=True)),
            note=f"Half are smaller than {number(errors.median)}, and their mean is {number(errors.bias)}. "
            "The outer bars include the largest 1%.",
        ),
    ]
