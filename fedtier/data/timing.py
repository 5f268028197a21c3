"""From the settings and the pace of the logs to what a schema says of time."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import msgspec
import numpy as np

from fedtier.common.config.durations import seconds_in
from fedtier.common.config.settings import Data
from fedtier.common.task.schema import DAY, Feature, Timing
from fedtier.common.task.spec import TaskSpec
from fedtier.data.schema.encoding import class_keys
from fedtier.data.table import Floats, key

USUAL_STEPS = 32  # of a forecast's window, where the settings give none
MOST_STEPS = 256
EPOCH = 1e8  # a later time is taken to count from 1970


@dataclass(frozen=True)
class Pace:
    step: float = 1.0  # the usual seconds from one moment to the next
    gap: float = 10.0  # more than this is a long gap
    dated: bool = False  # the times are dates, and do not count from the log's beginning


def pace_of(time: Floats) -> Pace | None:
    """Of one device, rounded. None for fewer than six moments."""
    moments = np.unique(time[~np.isnan(time)])
    if len(steps := np.diff(moments)) < 5:
        return None
    usual, long = np.quantile(steps, [0.5, 0.95], method="lower")
    return Pace(float(f"{usual:.4g}"), float(f"{max(10 * usual, 4 * long):.2g}"), bool(moments[-1] > EPOCH))


def fleet_pace(paces: Iterable[Pace | None]) -> Pace:
    """The median step, and a gap that is long even for the slower devices."""
    if not (known := [pace for pace in paces if pace]):
        return Pace()
    steps, gaps = sorted(pace.step for pace in known), sorted(pace.gap for pace in known)
    dated = 2 * sum(pace.dated for pace in known) > len(known)
    return Pace(steps[(len(steps) - 1) // 2], gaps[-1 - (len(gaps) - 1) // 3], dated)


def timing_of(data: Data, pace: Pace) -> Timing | None:
    if not data.has_windows:
        return Timing(data.time) if data.time else None
    horizon_timed, timed = isinstance(data.horizon, str), isinstance(data.window or data.horizon, str)
    horizon = seconds_in(data.horizon) if isinstance(data.horizon, str) else data.horizon or 0
    if isinstance(data.window, str):
        steps = max(1, round(seconds_in(data.window) / pace.step))
    else:
        steps = data.window or max(USUAL_STEPS, 2 * math.ceil(horizon / (pace.step if horizon_timed else 1)))
    half = MOST_STEPS // 2  # a longer window keeps its latest steps, and thins out the others
    lags = np.arange(steps) if steps <= MOST_STEPS else np.r_[:half, np.linspace(half, steps - 1, half).round()]
    return Timing(
        data.time or "",
        tuple(name for name in (data.site, data.device) if name),
        tuple((lags[::-1] * (pace.step if timed else 1.0)).tolist()),
        timed,
        float(horizon),
        horizon_timed,
        pace.step,
        pace.gap if data.time else 1.0,
        tuple(period for period in (DAY, 7 * DAY) if pace.dated and period > 2 * pace.step),
    )


def with_timing(spec: TaskSpec, data: Data, pace: Pace) -> TaskSpec:
    """For a task that was inferred from single rows."""
    if not (timing := timing_of(data, pace)):
        return spec
    schema, shape = spec.schema, spec.shape
    if timing.lags:
        features = [feature for feature in schema.features if key(feature.name) != key(timing.column)]
        if timing.horizon and spec.classes:
            features.append(Feature(schema.label, "category", categories=tuple(class_keys(spec))))
        elif timing.horizon:
            features.append(Feature(schema.label, "number", spec.centre, spec.scale))
        schema = msgspec.structs.replace(schema, features=tuple(features))
        shape = (len(timing.lags), sum(feature.width for feature in features) + 2 * len(timing.cycles))
    return msgspec.structs.replace(spec, shape=shape, schema=msgspec.structs.replace(schema, timing=timing))
