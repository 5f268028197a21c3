"""Rows in order of time: the column that gives it, the split that suits it, and whole blocks of a log."""

import logging
from dataclasses import replace
from itertools import chain

import numpy as np

from fedtier.common.config.settings import Data, Settings
from fedtier.common.errors import InputError
from fedtier.common.task.examples import Indices
from fedtier.common.task.log import ordered_by
from fedtier.common.task.schema import DAY
from fedtier.data.schema.clock import UNITS, seconds
from fedtier.data.schema.encoding import time_misfits
from fedtier.data.schema.inference import label_name, unused_columns
from fedtier.data.schema.levels import levels_of
from fedtier.data.schema.personal import words_of
from fedtier.data.splits import serial
from fedtier.data.splits.cutting import MOST_PUBLIC, TEST_SHARE, cut_off, public_rows
from fedtier.data.splits.partition import DEVICES, device_name
from fedtier.data.splits.subjects import group_numbers
from fedtier.data.stacking import groups, take
from fedtier.data.table import Column, Table, key
from fedtier.data.timing import EPOCH

log = logging.getLogger(__name__)
BIRTH = {"birth", "birthday", "birthdate", "born", "dob", "생년월일"}
MANY_DEVICES = 10  # enough to spare whole ones for the test
FEWEST_MOMENTS = 10  # for a column to be taken as the time unasked; fewer dates cannot be cut at a share of the rows
FEWEST_BLOCKS = 40  # in the source, for any to become public by default
_TIME = {"t", "ts", "time", "timestamp", "datetime", "date", "epoch", "elapsed", "seconds", "millis", "micros"}
_QUALIFIERS = {"stamp", "unix", "utc", "s", "sec", *UNITS}


def time_column(table: Table, data: Data) -> Column | None:
    """Return the likeliest column of times: one of dates, or one of numbers under a name such as `time`."""
    taken = unused_columns(data.model_copy(update={"drop": []})) | set(map(key, data.categorical))
    found = []
    for name, column in table.columns.items():
        words = set(words_of(column.name))
        named = bool(words & _TIME) and words <= _TIME | _QUALIFIERS
        likely = not words & BIRTH if column.time == "date" else named and not column.time
        if likely and name not in taken and np.isnan(column.numbers).mean() < 0.05:
            found.append(((column.time == "date", named, len(np.unique(column.numbers)), name), column))
    return max(found, key=lambda pair: pair[0])[1] if found and table.tensor is None else None


def timed_rows(table: Table, name: str | None) -> Table:
    """Leave out the rows that have no time, if the table has the column of that `name`."""
    column = table.columns.get(key(name or ""))
    return take(table, np.flatnonzero(column.present)) if name and column and not column.present.all() else table


def ordered(table: Table, data: Data, owners: np.ndarray) -> Indices:
    """All rows by device and time, and the same in any order of the file. With no time, they keep that order."""
    if not data.time:
        return np.argsort(owners, kind="stable")
    time = np.nan_to_num(seconds(table.columns[key(data.time)]), nan=-1e300)
    order = np.lexsort((time, owners))
    if ((np.diff(time[order]) != 0) | (np.diff(owners[order]) != 0)).all():
        return order
    columns = [table.columns[name] for name in sorted(table.columns.keys() - set(map(key, data.drop)))]
    cells = (levels_of(c).codes.astype(np.float64) if c.texts else c.numbers for c in columns)
    order = ordered_by(time, chain([time], cells))
    return order[np.argsort(owners[order], kind="stable")]


def with_time(data: Data, table: Table, owners: np.ndarray | None = None) -> Data:
    """Return the settings with `time` and `split` decided. `owners` numbers each row's device."""
    owners = np.zeros(table.rows, np.int64) if owners is None else owners
    given, found = data.time, None
    if given is None and (data.split != "rows" or data.has_windows):
        found = time_column(table, data)
        if found and not data.has_windows:
            few = data.split is None and len(np.unique(found.numbers)) < FEWEST_MOMENTS
            found = None if few or time_misfits(table, found.name) else found
    data = data.model_copy(update={"time": found.name if found else given or ""})
    if not data.time:
        return data.model_copy(update={"split": data.split or ("last" if data.has_windows else "rows")})
    _check(table, data.time)
    if data.has_windows or data.split == "time" or (given and data.split) or _is_series(table, data, owners):
        return data.model_copy(update={"split": data.split or _split_of_series(table, data, owners)})
    # A file whose rows run one way in time is a log, even if they are not alike.
    by_device = np.argsort(owners, kind="stable")
    steps = np.diff(seconds(table.columns[key(data.time)], by_device))[np.diff(owners[by_device]) == 0]
    kept = given or (data.split == "last" and serial.is_monotone(steps))
    return data.model_copy(update={"time": data.time if kept else "", "split": data.split or "rows"})


def _check(table: Table, name: str) -> None:
    if problems := time_misfits(table, name):
        raise InputError(*(f"data.time: {problem}" for problem in problems))
    column = table.columns[key(name)]
    if np.isnan(column.numbers).all():
        raise InputError(f"data.time: column {name!r} is empty. Name another.")
    if column.time == "clock" and np.nanmax(column.numbers) - np.nanmin(column.numbers) > 0.9 * DAY:
        raise InputError(f"data.time: {name!r} has times of day, which do not order several days. Add the date to it.")


def _is_series(table: Table, data: Data, owners: np.ndarray) -> bool:
    """Whether rows that follow each other in time are alike."""
    order = ordered(table, data, owners)
    sample = serial.sample_of(table, [order[own] for own in groups(owners[order], 1)])
    if data.group and key(data.group) in table.columns and (group := group_numbers(table, data)) is not None:
        sample = replace(sample, follows=sample.follows & (np.diff(group[sample.rows]) != 0))
    label, time = (sample.table.columns[key(name)] for name in (label_name(data), str(data.time)))
    others = unused_columns(data) | {key(time.name)}
    features = [column for name, column in sample.table.columns.items() if name not in others]
    classes = data.kind == "classification" or bool(np.isnan(label.numbers).all())
    y = serial.targets(label, classes)
    if features and not np.isnan(y).all() and serial.serial_columns(sample, features, y, classes):
        return True
    # A number called `time` may be a duration, which the label follows without the rows being a series.
    dated = time.time == "date" or not features or np.nanmax(seconds(time), initial=0) > EPOCH
    return bool(dated) and serial.autocorrelation(y, sample.owners, sample.follows) > serial.ALIKE


def _split_of_series(table: Table, data: Data, owners: np.ndarray) -> str:
    """Choose one cut-off time for all devices, unless their logs do not overlap in time."""
    time = seconds(table.columns[key(str(data.time))])
    known = np.flatnonzero(~np.isnan(time))
    spans = [(time[known[own]].min(), time[known[own]].max()) for own in groups(owners[known], 1) if len(own)]
    first, last = np.array(sorted(spans)).T
    many = len(first) >= MANY_DEVICES
    if last.max() > EPOCH:
        return "devices" if many and (first[1:] < np.maximum.accumulate(last)[:-1]).mean() < 0.2 else "time"
    # Clocks that count from each log's own beginning agree by chance. Those of a fleet also end together.
    together = (last > cut_off(time[known], TEST_SHARE)).mean() >= 0.8
    return "time" if together else "devices" if many else "last"


def warn_of_time(given: Data, settled: Data) -> None:
    if settled.time and given.time is None:
        log.warning(
            "column %r is taken as data.time, and orders each device's rows%s. Set data.time to it or another column, "
            'or to "" for none', settled.time, f' (data.split = "{settled.split}")' * settled.has_test,
        )  # fmt: skip


def public_blocks(y: np.ndarray, labelled: np.ndarray, owners: np.ndarray, reach: int, settings: Settings) -> Indices:
    """Choose public rows among `ordered` ones, in whole blocks that each fit some windows of that `reach`."""
    windows, size = max(16, reach // 2), settings.data.public
    length = reach + windows
    if not isinstance(size, int):
        # Without times, nothing would show where a block ends once it is in a file.
        enough = settings.data.time and labelled.sum() >= FEWEST_BLOCKS * length
        size = min(MOST_PUBLIC * length // windows, int(labelled.sum()) // 10) if enough else 0
    if not size:
        return np.empty(0, np.int64)
    blocks = np.cumsum((np.arange(len(owners)) - np.searchsorted(owners, owners)) % length == 0)
    whole = np.flatnonzero(labelled & (np.bincount(blocks)[blocks] == length))
    if 2 * size > len(whole):
        raise InputError(f"data.public = {size} is above half of the rows that fill whole windows. Use fewer, or 0.")
    sized = settings.with_values({"data.public": size})
    return np.flatnonzero(np.isin(blocks, blocks[whole[public_rows(y[whole], sized, blocks[whole])]]))


def periods(rows: int, reach: int, settings: Settings) -> dict[str, Indices]:
    """Made-up devices for one log, each with a period of its own."""
    if idle := [f"data.{name}" for name in ("dirichlet", "labels") if getattr(settings.data, name)]:
        raise InputError(f"{idle[0]} would tear the windows of a log apart. Remove it.")
    count = settings.topology.devices or max(min(DEVICES, rows // (20 * (reach + 5))), settings.topology.edges or 0, 1)
    if count * (reach + 1) > rows and settings.topology.devices:
        raise InputError(f"topology.devices = {count} leaves each too few of the {rows} rows for a window. Use fewer.")
    return {device_name(number): own for number, own in enumerate(np.array_split(np.arange(rows), count))}
