"""From the fleet's summed descriptions to the task. Up to a third of the devices may have lied in them."""

import logging
import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from fedtier.common.config.settings import Data
from fedtier.common.errors import InputError
from fedtier.common.task.description import WEIGHT, Description, Tally
from fedtier.common.task.schema import Feature, Scaling
from fedtier.common.task.spec import TaskSpec
from fedtier.common.task.sums import FEWEST_ROWS
from fedtier.data.files.tables.spelling import NAMES
from fedtier.data.schema.encoding import warn_of_twins
from fedtier.data.schema.inference import (
    MOST_CATEGORIES,
    MOST_CLASSES,
    TO_USE,
    channels_of,
    class_names,
    label_name,
    listed_feature,
    number_feature,
    schema_of,
    task_kind,
    unused_columns,
)
from fedtier.data.schema.levels import column_of, levels_of
from fedtier.data.table import Column, key
from fedtier.data.timing import Pace, joint_pace, with_timing
from fedtier.data.unlabelled import normal_levels

log = logging.getLogger(__name__)
ARRAY = " array"  # no column's key begins with a space
LEVEL = "level "  # begins the question of how a class or category is spelt
FENCE = 2  # spans of the usual devices' values: what lies further from them does not count for a column's scale
MOST_INPUTS = 1 << 28  # values in one row of an array
_FACTS = {"point": {".", ","}, "comma": {".", ","}, "dates": {"dmy", "mdy"}, "unusual": {""}, "names": NAMES}
_LIST_THEM = 'List every class in data.classes or, if the label is an amount, set data.task to "regression".'


def channel_key(number: int) -> str:
    return f"{ARRAY} {number}"


def tolerated(devices: int) -> int:
    """The number of lying devices that a fleet of this size can outvote."""
    return max(0, devices - 1) // 3


def _voters(tally: Tally, question: str) -> int:
    return sum(tally.votes.get(question, {}).values())


def _commonest(answers: Mapping[str, int], fits: Callable[[str], bool] = bool) -> str:
    return max(sorted(filter(fits, answers)), key=answers.__getitem__, default="")


def _ranked(tally: Tally, question: str) -> list[float]:
    """Each device's answer, where that is a number."""
    found: list[float] = []
    for answer, devices in tally.votes.get(question, {}).items():
        with suppress(ValueError):
            found += [float(answer)] * devices
    return sorted(filter(math.isfinite, found))


def _moments(tally: Tally, devices: int) -> tuple[float, float, float, float] | None:
    """The mean, the standard deviation, and the first and last cell, without cells far from most devices'."""
    firsts, lasts = _ranked(tally, "first cell"), _ranked(tally, "last cell")
    if not firsts or not lasts:
        return None
    outvoted = min(tolerated(devices), (min(len(firsts), len(lasts)) - 1) // 2)
    low, high = firsts[outvoted], lasts[-1 - outvoted]
    margin = FENCE * (abs(high - low) or max(abs(high), 1.0))
    if not (cells := {cell: n for cell, n in sorted(tally.cells.items()) if low - margin <= cell <= high + margin}):
        return None
    values, weights = np.array(list(cells)), np.array(list(cells.values()), float)
    unit = float(np.abs(values).max()) or 1.0  # or squares would overflow
    mean = np.average(values / unit, weights=weights) if len(cells) > 1 else values[0] / unit
    spread = np.sqrt(np.average((values / unit - mean) ** 2, weights=weights))
    return float(mean * unit), float(spread * unit), float(values[0]), float(values[-1])


def _levels(tally: Tally) -> dict[str, tuple[int, int, str]]:
    """The devices, the weight and the spelling of each level, in order. One device's `true` is another's `1`."""
    told = sorted(text for text in tally.texts if text and LEVEL + text in tally.votes)
    found = levels_of(column_of(told))
    weights, spellings = Counter[int](), [Counter[str]() for _ in found.keys]
    for text, code in zip(told, found.codes.tolist(), strict=True):
        weights[code] += tally.texts[text]
        spellings[code].update(tally.votes[LEVEL + text])
    return {
        name: (spellings[code].total(), weights[code], _commonest(spellings[code]) or name)
        for code, name in enumerate(found.keys)
    }


def _column(name: str, tally: Tally) -> Column:
    """Make a column without rows, which has only its name and the notation that the devices' files have proved."""
    shown = {
        (what, value)
        for what, allowed in _FACTS.items()
        for answer in tally.votes.get(what, ())
        for value in answer.split(" ")
        if key(value) in allowed
    }
    spelt = _commonest(tally.votes.get("name", {}), lambda spelling: key(spelling) == name) or name
    return replace(column_of([]), name=spelt, shown=frozenset(shown))


def _check_notation(name: str, tally: Tally, devices: int) -> None:
    """Explain a missing histogram, if the devices sent none because they could read the column in two ways."""
    if _voters(tally, "unclear") > tolerated(devices):
        raise InputError(
            f"the devices can read column {name!r} in two ways, as with 01/02/2024 or 1,234. "
            "Set data.dates or data.decimal."
        )


def _feature(name: str, tally: Tally, devices: int, settings: Data) -> Feature | str:
    """The feature, or why the column is none."""
    kinds, gaps = Counter(tally.votes.get("kind", {})), "gaps" in tally.votes
    if given := listed_feature(name, settings, gaps):
        return given
    # A device with few rows shows neither, so over a third of the devices is enough.
    if kinds["id"] + kinds["personal"] > tolerated(kinds.total()):
        return f"it looks like an id, names or free text {TO_USE}"
    if kinds["category"] and 2 * (kinds["category"] + kinds["few numbers"]) > kinds.total():
        levels = _levels(tally)
        told = sum(weight for _, weight, _ in levels.values()) / (WEIGHT * kinds.total())
        widespread = sum(named > 1 for named, _, _ in levels.values()) > 1  # small devices name few values each
        if not levels or (told < 0.5 and not widespread and key(name) not in map(key, settings.categories)):
            return f"most of its values are in fewer than {FEWEST_ROWS} rows of a device (list them in data.values)"
        kept = sorted(levels, key=lambda level: (levels[level][0] < 2, -levels[level][1]))[:MOST_CATEGORIES]
        return Feature(name, "category", categories=tuple(level for level in levels if level in kept), gaps=gaps)
    if not (moments := _moments(tally, devices)):
        _check_notation(name, tally, devices)
        return f"no device has {FEWEST_ROWS} values of it"
    kind: Any = next((time for time in ("date", "clock") if 2 * kinds[time] > kinds.total()), "number")
    return number_feature(name, kind, *moments, timed="times of day" in tally.votes, gaps=gaps)


def _is_regression(tally: Tally, label: Column, settings: Data) -> bool:
    if settings.kind:
        return settings.kind == "regression"
    kinds = Counter(tally.votes.get("kind", {}))
    if 2 * kinds["category"] > kinds.total():
        return False
    amounts = 2 * kinds["number"] > kinds.total()
    if sum(tally.texts.values()) > (0.9 if amounts else 0.5) * WEIGHT * kinds.total():
        return task_kind(replace(column_of(list(_levels(tally))), name=label.name), settings) == "regression"
    if not amounts:
        raise InputError(f"data.label: the devices have too few rows to show what {label.name!r} holds. {_LIST_THEM}")
    return True


def _classes(tally: Tally, label: Column, devices: int) -> tuple[Sequence[str], Sequence[str]]:
    """Return the classes' keys and spellings. One that a single device names may be real, so it is never dropped."""
    levels = _levels(tally)
    if not 2 <= len(levels) <= MOST_CLASSES:
        raise InputError(
            f"data.label: the devices name {len(levels)} classes of {label.name!r}, not 2 to {MOST_CLASSES:,}. "
            f"A device names only those that {FEWEST_ROWS} of its rows have. {_LIST_THEM}"
        )
    lone = [spelling for named, _, spelling in levels.values() if named < 2] if tolerated(devices) else []
    if len(lone) > max(devices, len(levels) - len(lone)):
        raise InputError(
            f"data.label: {len(lone)} of the {len(levels)} classes of {label.name!r} are each named by one device "
            f"alone, which may have invented them. {_LIST_THEM}"
        )
    if lone:
        log.warning("one device alone has each of the classes %.200r. If one is none, set data.classes", lone)
    return list(levels), [spelling for _, _, spelling in levels.values()]


def _array(fleet: Description) -> tuple[tuple[int, ...], int | None, bool, Scaling | None]:
    """The shape of an input, the value of white, whether it has ids, and its scaling."""
    tally = fleet.columns[ARRAY]
    dtype, *sizes = _commonest(tally.votes["form"]).split(" ")
    shape = tuple(int(size) if size.isascii() and size.isdigit() else 0 for size in sizes)
    if not 0 < math.prod(shape) <= MOST_INPUTS or not 0 < len(shape) < 16:
        raise InputError("the devices' arrays have no usable shape. Save them alike, or set data.schema.")
    if dtype == "uint8":
        whites = _ranked(tally, "white") or [255]
        return shape, min(255, max(1, int(whites[-1 - tolerated(len(whites))]))), False, None
    if dtype == "int64":
        return shape, None, True, None
    axis, channels = channels_of(np.empty((0, *shape)))
    tallies = [fleet.columns.get(channel_key(number), Tally()) for number in range(len(channels))]
    found = [_moments(tally, fleet.devices) or (0.0, 1.0) for tally in tallies]
    return shape, None, False, Scaling(axis, tuple(m[0] for m in found), tuple(m[1] or 1.0 for m in found))


def _pace(tally: Tally) -> Pace:
    """Read the devices' pace from the label's tally, which carries their answers about time."""
    told = ([x for x in _ranked(tally, what) if 0 < x < 1e30] for what in ("step", "gap", "days", "change"))
    steps, gaps, days, changes = told
    return joint_pace(steps, gaps, days, changes, _voters(tally, "dated"))


def spec_of_fleet(fleet: Description, settings: Data) -> TaskSpec:
    """Infer the task from the fleet's description. The caller adds the classes' shares."""
    name, devices = key(label_name(settings)), fleet.devices
    if settings.time is None and name in fleet.columns and 2 * _voters(fleet.columns[name], "time") > devices:
        settings = settings.model_copy(update={"time": _commonest(fleet.columns[name].votes["time"])})
    if name not in fleet.columns:
        raise InputError(f"no device has described rows with the label {label_name(settings)!r}. Check data.label.")
    tally, label = fleet.columns[name], _column(name, fleet.columns[name])
    classes, levels, centre, scale = tuple[str, ...](), tuple[str, ...](), 0.0, 1.0
    if settings.finds_anomalies:
        levels = normal_levels(settings)
    elif not _is_regression(tally, label, settings):
        classes, levels = class_names(settings, lambda: _classes(tally, label, devices))
        warn_of_twins(label.name, classes)
    elif moments := _moments(tally, devices):
        centre, scale = moments[0], moments[1] or 1.0
    else:
        _check_notation(label.name, tally, devices)
        raise InputError(f"data.label: no device has {FEWEST_ROWS} amounts in {label.name!r}. Set data.schema.")
    columns, features = [label], list[Feature]()
    if 2 * _voters(fleet.columns.get(ARRAY, Tally()), "form") > devices:
        shape, pixel_max, ids, scaling = _array(fleet)
    else:
        named = {name: _voters(fleet.columns[name], "name") for name in fleet.columns.keys() - unused_columns(settings)}
        if rare := sorted(name for name, count in named.items() if 0 < 2 * count < devices):
            log.warning("left out, for most devices lack them: the columns %.300r", rare)
        for name in sorted(name for name, count in named.items() if 2 * count >= devices):
            column = _column(name, fleet.columns[name])
            if isinstance(found := _feature(column.name, fleet.columns[name], devices, settings), str):
                log.warning("column %r is left out: %s", column.name, found)
                continue
            warn_of_twins(found.name, found.categories)
            columns.append(column)
            features.append(found)
        if not features and not settings.horizon:
            raise InputError("the devices' rows leave no column to learn from. Check data.drop, or set data.schema.")
        shape, pixel_max, ids, scaling = (sum(feature.width for feature in features),), None, False, None
    named_by_fleet = bool(classes) and not settings.classes
    schema = schema_of(columns, tuple(features), scaling, levels, settings, fleet_classes=named_by_fleet)
    spec = TaskSpec(
        shape, classes, pixel_max, ids, schema=schema, centre=centre, scale=scale, anomaly=settings.finds_anomalies
    )
    return with_timing(spec, settings, _pace(tally))
