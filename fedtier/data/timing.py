"""From the settings and the pace of the logs to what a schema says of time."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import msgspec
import numpy as np

from fedtier.common.config.durations import seconds_in
from fedtier.common.config.settings import Data
from fedtier.common.errors import InputError
from fedtier.common.task.examples import Indices
from fedtier.common.task.log import Log, in_order
from fedtier.common.task.schema import DAY, Feature, Schema, Timing
from fedtier.common.task.spec import TaskSpec
from fedtier.data.schema.clock import TO_NAME, seconds
from fedtier.data.schema.encoding import class_keys
from fedtier.data.schema.inference import label_name
from fedtier.data.schema.outliers import IN_LABELS, outliers
from fedtier.data.table import Table, key

USUAL_STEPS = 32  # of a forecast's window, where the settings give none
MOST_STEPS = 256
LEAST_CHANGE = 0.01  # of the label's spread
TURNS = 3  # of a cycle that the logs must span, or its phase would only name the moments trained on
EPOCH = 1e8  # a later time is taken to count from 1970


@dataclass(frozen=True)
class Pace:
    step: float = 1.0  # the usual seconds from one moment to the next
    gap: float = 10.0  # more than this is a long gap
    dated: bool = False  # the times are dates, and do not count from the log's beginning
    days: float = 0.0  # that the log spans, rounded down to a power of two
    change: float = 0.0  # of a forecast's amount up to the horizon, as a root mean square; 0 if it is not known


def pace_of(table: Table, data: Data, rows: Indices) -> Pace | None:
    """Measure the pace of one device's `rows`, rounded. Return None for fewer than six distinct times."""
    time = seconds(table.columns[key(data.time)], rows) if data.time else np.arange(len(rows), dtype=np.float64)
    rows, time = rows[~np.isnan(time)], time[~np.isnan(time)]
    if len(steps := np.diff(np.unique(time))) < 5:
        return None
    usual, long = np.quantile(steps, [0.5, 0.95], method="lower")
    pace = Pace(float(f"{usual:.4g}"), float(f"{max(10 * usual, 4 * long):.2g}"), bool(time.max() > EPOCH))
    pace = replace(pace, days=_days(time))
    if not data.horizon or data.kind == "classification":
        return pace
    amounts = table.columns[key(label_name(data))].numbers[rows]
    amounts[outliers(amounts, IN_LABELS)] = np.nan
    order = in_order(time, amounts[:, None])
    log = Log(Schema(timing=timing_of(data, pace)), time[order], np.empty((len(rows), 0), np.float32))
    targets, amounts = log.targets(np.arange(len(log))), amounts[order]
    changes = (amounts[targets] - amounts)[targets >= 0]
    if np.count_nonzero(changes := changes[~np.isnan(changes)]) < 5:
        return pace
    return replace(pace, change=float(np.exp2(np.round(np.log2(np.mean(changes**2)) / 2))))


def check_span(table: Table, data: Data) -> None:
    """Refuse a window longer than the log. A spreadsheet's dates count days, and would pass for a few seconds."""
    column = table.columns.get(key(data.time or ""))
    if not isinstance(data.window, str) or not column or column.time or np.isnan(time := seconds(column)).all():
        return
    if np.nanmax(time) < EPOCH and 0 < (span := np.nanmax(time) - np.nanmin(time)) < seconds_in(data.window):
        raise InputError(
            f"data.window = {data.window!r} is longer than the {span:g} seconds that column {column.name!r} spans. "
            "Shorten it or, if that column counts hours or days, give data.window and data.horizon in rows."
        )


def _days(time: np.ndarray) -> float:
    return float(np.exp2(np.floor(np.log2(max(1, (np.nanmax(time) - np.nanmin(time)) / DAY)))))


def fleet_pace(table: Table, data: Data, devices: Sequence[Indices]) -> Pace:
    """Measure the pace of a table's devices. Days are counted over all, as public rows are only blocks of each."""
    paces = [pace for rows in devices if (pace := pace_of(table, data, rows))] if data.has_windows else []
    steps, gaps, changes = [p.step for p in paces], [p.gap for p in paces], [p.change for p in paces if p.change]
    days = [_days(seconds(table.columns[key(data.time)], np.concatenate(devices)))] if paces and data.time else []
    return joint_pace(sorted(steps), sorted(gaps), days, sorted(changes), sum(pace.dated for pace in paces))


def joint_pace(
    steps: Sequence[float], gaps: Sequence[float], days: Sequence[float], changes: Sequence[float], dated: int
) -> Pace:
    """Combine the devices' figures, each list ascending. A third of the devices cannot move the result far."""

    def high(values: Sequence[float]) -> float:
        return values[-1 - (len(values) - 1) // 3]

    if not steps or not gaps:
        return Pace()
    change = math.sqrt(np.mean(np.minimum(changes, 8 * high(changes)) ** 2)) if changes else 0.0
    return Pace(steps[(len(steps) - 1) // 2], high(gaps), 2 * dated > len(steps), high(days) if days else 0.0, change)


def timing_of(data: Data, pace: Pace) -> Timing | None:
    if not data.has_windows:
        return Timing(data.time) if data.time else None
    horizon_timed, timed = isinstance(data.horizon, str), isinstance(data.window or data.horizon, str)
    if (timed or horizon_timed) and not data.time:
        raise InputError("a duration in data.window or data.horizon needs a column of times. Set data.time.")
    horizon = seconds_in(data.horizon) if isinstance(data.horizon, str) else data.horizon or 0
    if isinstance(data.window, str):
        steps = max(1, round(seconds_in(data.window) / pace.step))
    else:
        steps = data.window or max(USUAL_STEPS, 2 * math.ceil(horizon / (pace.step if horizon_timed else 1)))
    half = MOST_STEPS // 2  # a longer window keeps its latest steps, and thins out the others
    lags = np.arange(steps) if steps <= MOST_STEPS else np.r_[:half, np.linspace(half, steps - 1, half).round()]
    return Timing(
        data.time or "",
        owners_in(data),
        tuple((lags[::-1] * (pace.step if timed else 1.0)).tolist()),
        timed,
        float(horizon),
        horizon_timed,
        pace.step,
        pace.gap if data.time else 1.0,
        tuple(period for period in (DAY, 7 * DAY) if pace.dated and 2 * pace.step < period < pace.days * DAY / TURNS),
    )


def reach(timing: Timing) -> int:
    """About how many rows lie between a window's beginning and its label."""
    back = timing.lags[0] / timing.step if timing.timed else timing.lags[0]
    return math.ceil(back + timing.steps_ahead)


def with_timing(spec: TaskSpec, data: Data, pace: Pace) -> TaskSpec:
    """Add the time, the windows and the horizon to a task that was inferred from single rows."""
    if not (timing := timing_of(data, pace)):
        return spec
    if isinstance(data.window, str) and pace != Pace() and 2 * seconds_in(data.window) < pace.step:
        raise InputError(
            f"data.window = {data.window!r} is far shorter than the {pace.step:g} seconds between two rows. Lengthen "
            f"it. {TO_NAME}"
        )
    schema, scale = spec.schema, spec.scale
    # A date tells the hour and the weekday, but a number of seconds only where in its log a row is.
    features = [f for f in schema.features if key(f.name) != key(timing.column) or (f.cycles and not timing.lags)]
    if timing.horizon and spec.classes:
        features.append(Feature(schema.label, "category", categories=tuple(class_keys(spec))))
    elif timing.horizon:
        # What is learnt is the change, so that sets the units of the loss.
        scale = max(pace.change, LEAST_CHANGE * scale) if pace.change else scale
        spread = max(spec.scale, scale / 2)
        features.append(
            Feature(schema.label, "number", spec.centre, spread, spec.centre - 3 * spread, spec.centre + 3 * spread)
        )
    if timing.lags and not features:
        raise InputError("data.window needs a table with a column to learn from. Check data.drop, or remove it.")
    schema = msgspec.structs.replace(schema, features=tuple(features) or schema.features, timing=timing)
    width = sum(feature.width for feature in schema.features)
    shape = (len(timing.lags), width + 2 * len(timing.cycles)) if timing.lags else (width,) if width else spec.shape
    return msgspec.structs.replace(spec, shape=shape, schema=schema, scale=scale)


def with_timing_of(start: TaskSpec, data: Data) -> TaskSpec:
    """Apply the settings for time to the task of an earlier run, whose windows cannot change."""
    old = start.schema.timing or Timing()
    if not old.lags and not data.has_windows:
        timing = start.schema.timing if data.time is None else timing_of(data, Pace())
    else:
        named = data.model_copy(update={"time": old.column if data.time is None else data.time})
        new = timing_of(named, Pace(old.step)) or old
        differs = {
            "window": not old.lags or (new.lags, new.timed) != (old.lags, old.timed),
            "horizon": (new.horizon, new.horizon_timed) != (old.horizon, old.horizon_timed),
        }
        if odd := [f"data.{name}" for name, other in differs.items() if other and getattr(data, name)]:
            origin = "model.start" if data.schema is None else "data.schema"
            raise InputError(f"{origin} was trained with another {' and '.join(odd)}. Remove one or the other.")
        timing = msgspec.structs.replace(old, column=named.time or old.column, owners=owners_in(data) or old.owners)
    return msgspec.structs.replace(start, schema=msgspec.structs.replace(start.schema, timing=timing))


def as_known(data: Data, known: TaskSpec | None) -> Data:
    """Give the settings the time column of a known task, and a window if that task has one."""
    if not known or not (timing := known.schema.timing):
        return data
    return data.model_copy(update={"time": timing.column, "window": len(timing.lags) or None})


def owners_in(data: Data) -> tuple[str, ...]:
    return tuple(name for name in (data.site, data.device) if name and data.device)
