"""The part of a run's page that says how good the model is."""

import math
from collections.abc import Iterator, Sequence

from fedtier.report.html.axes import Axis
from fedtier.report.html.charts import COLOURS, Level, Series, lines
from fedtier.report.html.markup import Content, card, notice
from fedtier.report.html.tables import table
from fedtier.report.measures import (
    ACCURACY,
    BACKDOOR,
    BALANCED,
    BESIDE_RMSE,
    LOSS,
    MEASURES,
    PR_AUC,
    RMSE,
    ROC_AUC,
    Measure,
    alarms,
    as_named,
    has_classes,
    measures_in,
)
from fedtier.report.record import RunFiles
from fedtier.report.units import counted, percent

PUBLIC = "public rows alone"
PERSISTENCE = "persistence"
MOST_CHARTS = 6  # of a task's own metrics, and of those that clients report


def _measure(record: RunFiles) -> Measure:
    """With no test rows, users' own clients may give only a loss, and a small fleet no balanced accuracy."""
    measure, last = MEASURES[record.details.measure], record.metrics
    if record.details.by_devices and last and measure.key not in last:
        return ACCURACY if ACCURACY.key in last else LOSS
    return measure


def scored_rows(record: RunFiles) -> str:
    return "held-out rows" if record.details.by_devices else "test rows"


def _own_measures(record: RunFiles) -> list[Measure]:
    """The metrics of a user's task."""
    return measures_in(record.metrics, LOSS)[1:] if record.details.measure == LOSS.key else []


def quality_tiles(record: RunFiles) -> Iterator[tuple[str, str, str]]:
    measure, last = _measure(record), record.metrics
    if last:
        other = ACCURACY if measure is BALANCED else BALANCED
        others = {LOSS: _own_measures(record)[:2], RMSE: BESIDE_RMSE, ROC_AUC: [PR_AUC]}
        remark = ", ".join(f"{m.label:.24} {m.phrase(m.of(last))}" for m in others.get(measure, [other]))
        unit = f"in units of {record.details.label}; " * (measure is RMSE)
        yield measure.title, measure.phrase(measure.of(last)), unit + remark
    if unchanged := record.details.persistence:
        yield PERSISTENCE.capitalize(), measure.phrase(measure.of(unchanged)), "predicting the last known value"
    if record.details.public_only:
        rows = counted(record.details.public_rows, "row")
        yield PUBLIC.capitalize(), measure.phrase(measure.of(record.details.public_only)), f"{rows}, no federation"
    if BACKDOOR in measures_in(last, measure):
        yield "Backdoor succeeds", percent(BACKDOOR.of(last)), "of test rows with the trigger"


def quality_notices(record: RunFiles) -> Iterator[Content]:
    """Notices of each baseline that a finished run does not beat, and of the alarms that its threshold raises."""
    measure = _measure(record)
    fleet = measure.of(record.metrics)
    for who, name, metrics in (
        ("the forecast", PERSISTENCE, record.details.persistence),
        ("federation", f"the {PUBLIC}", record.details.public_only),
    ):
        baseline = measure.of(metrics or {})
        if not (record.health or math.isnan(baseline) or measure.sign * (fleet - baseline) > 0):
            scores = f"{measure.label} {measure.phrase(fleet)} against {measure.phrase(baseline)}"
            yield notice(f"In this run, {who} does not beat {name}: {scores}.", tone="warn")
    if raised := alarms(record.ending.threshold, final := record.ending.metrics):
        text = f"Alarms: {raised}."
        if has_classes(final) and not record.details.by_devices:
            text += f" Under it, {measure.label} is {measure.phrase(measure.of(final))}."
            text += " The other figures are without it."
        if own := len(record.ending.device_thresholds):
            text += f" Devices with a threshold of their own: {own:,}."
        yield notice(text, key="alarms")


def _alone(record: RunFiles, measure: Measure) -> list[Level]:
    unchanged = Level(PERSISTENCE, measure.of(record.details.persistence or {}), COLOURS[2])
    return [Level(PUBLIC, measure.of(record.details.public_only or {}), COLOURS[1]), unchanged]


def curves(record: RunFiles) -> list[Content]:
    measure, rounds = _measure(record), record.history.rounds
    y, levels = measure.axis(record.details.label), _alone(record, measure)
    by_round = [Series("the fleet", [(r.number, measure.of(r.metrics)) for r in rounds])]
    if BACKDOOR in measures_in(record.metrics, measure):
        by_round.append(Series("backdoor succeeds", [(r.number, BACKDOOR.of(r.metrics)) for r in rounds], "var(--bad)"))
    by_bytes = [Series("the fleet", [(r.sent, measure.of(r.metrics)) for r in rounds])]
    rows = counted(record.details.test_rows, "test row") if record.details.test_rows else "the test rows"
    if record.details.by_devices:
        rows = "one half of the devices' held-out rows, before each round. The final figures are of the other half"
    return [
        card(
            f"{measure.title} by round",
            lines(by_round, Axis("round", "count"), y, levels),
            note=f"On {rows}.{measure.direction}",
        ),
        card(
            f"{measure.title} by traffic",
            lines(by_bytes, Axis("sent so far", "bytes", zero=True), y, levels),
            note="Every message on every link, up and down.",
        ),
    ]


def further_curves(record: RunFiles) -> Iterator[Content]:
    """A card each for a task's own metrics, the training loss, and the metrics of the user's own clients."""
    rounds, last = record.history.rounds, record.metrics

    def by_round(name: str, who: str, values: Sequence[float | None], note: str, levels: Sequence[Level]) -> Content:
        series = [Series(who, [(r.number, value) for r, value in zip(rounds, values, strict=True)])]
        return card(f"{name} by round", lines(series, Axis("round", "count"), Axis(name), levels), note=note)

    own = _own_measures(record)
    for m in own[:MOST_CHARTS]:
        values = [m.of(r.metrics) for r in rounds]
        yield by_round(
            m.label, "the fleet", values, f"The task's own metric, on the {scored_rows(record)}.", _alone(record, m)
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
