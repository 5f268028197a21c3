"""The part of a run's page that says how good the model is."""

import math
from collections.abc import Iterator, Sequence

from fedtier.common.storage.details import Curve, Errors
from fedtier.report.files import Metrics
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
from fedtier.report.html.markup import Content, card, notice, table, tag
from fedtier.report.measures import (
    ACCURACY,
    BACKDOOR,
    BALANCED,
    LOSS,
    MEASURES,
    PR_AUC,
    RMSE,
    ROC_AUC,
    Measure,
    as_named,
    measures_in,
)
from fedtier.report.record import RunFiles
from fedtier.report.units import counted, number, percent, size

PUBLIC = "public rows alone"
PERSISTENCE = "persistence"
BESIDE_RMSE = [Measure("r2", "R²", percent=False), Measure("mae", "MAE", percent=False)]
MOST_CLASSES = 20
FEW_CLASSES = 4  # which leave room for their precision
MOST_CHARTS = 6  # of a task's own metrics, and of those that clients report


def _measure(record: RunFiles) -> Measure:
    """With no test rows, users' own clients may give only a loss, and a small fleet no balanced accuracy."""
    measure, last = MEASURES[record.details.measure], record.metrics
    if record.details.by_devices and last and measure.key not in last:
        return ACCURACY if ACCURACY.key in last else LOSS
    return measure


def _rows(record: RunFiles) -> str:
    return "held-out rows" if record.details.by_devices else "test rows"


def quality_tiles(record: RunFiles) -> Iterator[tuple[str, str, str]]:
    measure, last = _measure(record), record.metrics
    if last:
        other = ACCURACY if measure is BALANCED else BALANCED
        others = {LOSS: measures_in(last, LOSS)[1:3], RMSE: BESIDE_RMSE, ROC_AUC: [PR_AUC]}
        remark = ", ".join(f"{m.label:.24} {m.phrase(m.of(last))}" for m in others.get(measure, [other]))
        yield measure.title, measure.phrase(measure.of(last)), remark
    if unchanged := record.details.persistence:
        yield PERSISTENCE.capitalize(), measure.phrase(measure.of(unchanged)), "predicting the last known value"
    if record.public_only:
        rows = counted(record.details.public_rows, "row")
        yield PUBLIC.capitalize(), measure.phrase(measure.of(record.public_only)), f"{rows}, no federation"
    if BACKDOOR in measures_in(last, measure):
        yield "Backdoor succeeds", percent(BACKDOOR.of(last)), "of test rows with the trigger"


def futility(record: RunFiles) -> Content:
    """A warning, if the finished run gained nothing."""
    measure = _measure(record)
    fleet, alone = measure.of(record.metrics), measure.of(record.public_only or {})
    if not record.health and measure.sign * (fleet - (unchanged := measure.of(record.details.persistence or {}))) <= 0:
        scores = f"{measure.label} {measure.phrase(fleet)} against {measure.phrase(unchanged)}"
        return notice(f"In this run, the forecast does not beat {PERSISTENCE}: {scores}.", tone="warn")
    if record.health or math.isnan(alone) or measure.sign * (fleet - alone) > 0:
        return None
    scores = f"{measure.label} {measure.phrase(fleet)} against {measure.phrase(alone)}"
    return notice(f"In this run, federation does not beat the {PUBLIC}: {scores}.", tone="warn")


def _alone(record: RunFiles, measure: Measure) -> list[Level]:
    unchanged = Level(PERSISTENCE, measure.of(record.details.persistence or {}), COLOURS[2])
    return [Level(PUBLIC, measure.of(record.public_only or {}), COLOURS[1]), unchanged]


def curves(record: RunFiles) -> list[Content]:
    measure, rounds = _measure(record), record.history.rounds
    y, levels = Axis(measure.label, measure.phrase), _alone(record, measure)
    by_round = [Series("the fleet", [(r.number, measure.of(r.metrics)) for r in rounds])]
    if BACKDOOR in measures_in(record.metrics, measure):
        by_round.append(Series("backdoor succeeds", [(r.number, BACKDOOR.of(r.metrics)) for r in rounds], "var(--bad)"))
    by_bytes = [Series("the fleet", [(r.sent, measure.of(r.metrics)) for r in rounds])]
    rows = counted(record.details.test_rows, "test row") if record.details.test_rows else "the test rows"
    if record.details.by_devices:
        rows = "the devices' steering rows, of the model that each round began with"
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


def further_curves(record: RunFiles) -> Iterator[Content]:
    """A card each for a task's own metrics, the training loss, and the metrics of the user's own clients."""
    rounds, last = record.history.rounds, record.metrics

    def by_round(name: str, who: str, values: Sequence[float | None], note: str, levels: Sequence[Level]) -> Content:
        series = [Series(who, [(r.number, value) for r, value in zip(rounds, values, strict=True)])]
        return card(f"{name:.60} by round", lines(series, Axis("round", whole=True), Axis(name), levels), note=note)

    own = measures_in(last, LOSS)[1:] if record.details.measure == LOSS.key else []
    for m in own[:MOST_CHARTS]:
        values = [m.of(r.metrics) for r in rounds]
        yield by_round(
            m.label, "the fleet", values, f"The task's own metric, on the {_rows(record)}.", _alone(record, m)
        )
    if any(r.train_loss is not None for r in rounds):
        losses = [r.train_loss for r in rounds]
        yield by_round("Training loss", "the devices", losses, "As the devices report it, on their own rows.", ())
    latest = next((r.client_metrics for r in reversed(rounds) if r.client_metrics), {})
    reported = as_named(latest)
    for m in reported[:MOST_CHARTS]:
        values = [m.of(r.client_metrics) for r in rounds]
        yield by_round(m.label, "the clients", values, "As your own clients report it, weighted by their rows.", ())
    rest = [(m, "the task", last) for m in own[MOST_CHARTS:]]
    rest += [(m, "the clients", dict(latest)) for m in reported[MOST_CHARTS:]]
    if rest:
        figures = ([m.label, source, m.phrase(m.of(metrics))] for m, source, metrics in rest)
        yield card("More metrics", table(["metric", "from", "latest"], figures))


def weaknesses(record: RunFiles) -> list[Content]:
    """Recall by class and the precision-recall curve, or a regression's errors."""
    last, details = record.metrics, record.details
    cards = [_recall(last, record.public_only or {}, _rows(record))] if _by_class(last, {}, "recall") else []
    cards += [_precision_and_recall(details.curve, last, _rows(record))] if details.curve else []
    return cards + (_errors(details.errors, details.label) if details.errors else [])


def _precision_and_recall(curve: Curve, metrics: Metrics, among: str) -> Content:
    axes = (Axis(name, percent, zero=True) for name in ("recall", "precision"))
    areas = " and ".join(f"{m.label} {m.phrase(m.of(metrics))}" for m in (ROC_AUC, PR_AUC))
    return card(
        "Precision against recall",
        lines([Series("the fleet", curve.points)], next(axes), next(axes), [Level("guessing", curve.share)]),
        note=f"On the {among}, as the threshold falls: {areas}. The positive class is {curve.positive!r:.60}.",
    )


def _by_class(fleet: Metrics, alone: Metrics, metric: str) -> list[Bar]:
    """Lowest first. None for a user's metric of that name, which is one number."""
    ours, theirs = (found if isinstance(found := metrics.get(metric), dict) else {} for metrics in (fleet, alone))
    return [Bar(name, ours[name], percent(ours[name]), theirs.get(name)) for name in sorted(ours, key=ours.__getitem__)]


def _recall(fleet: Metrics, alone: Metrics, among: str) -> Content:
    rows, precisions = _by_class(fleet, alone, "recall"), _by_class(fleet, alone, "precision")
    key = legend([("the fleet", COLOURS[0], "box"), *[(PUBLIC, "var(--ink)", "tick")] * bool(alone)])
    rest = rows[MOST_CLASSES:]
    more = tag("details", tag("summary", f"{len(rest):,} more"), bars(rest)) if rest else None
    note = f"The share of each class's {among} that the model gets right, lowest first."
    precision = (
        [
            tag("h3", "Precision"),
            tag("p", "How often it is right when it names that class.", class_="note"),
            bars(precisions),
        ]
        if 0 < len(precisions) <= FEW_CLASSES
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
