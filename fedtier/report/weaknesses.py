"""The part of a run's page that says where the model errs."""

from fedtier.common.storage.details import Curve, Errors, Metrics
from fedtier.report.html.axes import Axis
from fedtier.report.html.charts import COLOURS, GREY, Bar, Level, Ribbon, Series, Stack, bars, columns, legend, lines
from fedtier.report.html.markup import Content, card, tag
from fedtier.report.measures import PR_AUC, ROC_AUC
from fedtier.report.quality import PUBLIC, scored_rows
from fedtier.report.record import RunFiles
from fedtier.report.units import counted, number, percent

MOST_CLASSES = 20
FEW_CLASSES = 4  # which leave room for their precision


def weaknesses(record: RunFiles) -> list[Content]:
    """Recall by class and the precision-recall curve, or a regression's errors."""
    last, details = record.metrics, record.details
    cards = (
        [_recall(last, record.details.public_only or {}, scored_rows(record))] if _by_class(last, {}, "recall") else []
    )
    if details.curve:
        cards.append(_precision_and_recall(details.curve, last | record.ending.metrics, scored_rows(record)))
    return cards + (_errors(details.errors, details.label) if details.errors else [])


def _precision_and_recall(curve: Curve, metrics: Metrics, among: str) -> Content:
    series = [Series("the fleet", curve.points)]
    detected, false = metrics.get("detected"), metrics.get("false_alarms")
    if isinstance(detected, float) and isinstance(false, float) and detected:
        precision = detected * curve.share / (detected * curve.share + false * (1 - curve.share))
        series.append(Series("at the run's threshold", [(detected, precision)], "var(--bad)"))
    x = Axis("recall: positive rows that raise an alarm", "share", zero=True)
    y = Axis("precision: alarms that are right", "share", zero=True)
    areas = " and ".join(f"{m.label} {m.phrase(m.of(metrics))}" for m in (ROC_AUC, PR_AUC))
    return card(
        "Precision against recall",
        lines(series, x, y, [Level("guessing", curve.share)]),
        note=f"On the {among}, as the threshold falls: {areas}. The positive class is {curve.positive!r}.",
    )


def _by_class(fleet: Metrics, alone: Metrics, metric: str) -> list[Bar]:
    """A bar for each class, lowest first. A user's metric of that name is one number, and gets no bars."""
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
        for low, name, colour in ((0, "90% of rows", "var(--pale)"), (1, "50% of rows", "var(--deep)"))
    ]
    histogram = [Stack("test rows", errors.counts, COLOURS[0])]
    direction = "high" if errors.bias >= 0 else "low"
    return [
        card(
            "Predicted against true",
            lines(series, Axis(f"true {label}"), Axis(f"predicted {label}"), ribbons=ribbons),
            note=f"The test rows in {counted(len(bands), 'group')} by their true value.",
        ),
        card(
            "Errors",
            columns(errors.borders, histogram, Axis(f"predicted minus true {label}"), Axis("rows", "count")),
            note=f"In units of {label}, half of the predictions are off by less than {number(errors.median)}. On "
            f"balance they are {number(abs(errors.bias))} too {direction}, which is their bias. "
            "The outer bars include the largest 1% of errors.",
        ),
    ]
