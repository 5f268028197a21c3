"""A table that fits its schema, encoded once. Any part of it then becomes rows or windows to train or score on."""

import logging
from dataclasses import dataclass
from typing import Self

import numpy as np

from fedtier.common.task.examples import ArrayRows, Examples, Indices, Windows, joined_windows
from fedtier.common.task.log import Log, Values, in_order
from fedtier.common.task.spec import TaskSpec
from fedtier.data.schema.encoding import tamed
from fedtier.data.schema.inputs import inputs
from fedtier.data.stacking import groups
from fedtier.data.table import Floats, Table, key
from fedtier.data.windows import labelled, times_of, values_of

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Encoded:
    """Each array has an entry for every row of the table."""

    table: Table
    spec: TaskSpec
    rows: Examples[np.ndarray]  # under windows, `x` holds a log's values
    usable: np.ndarray  # whether a row has a label that the task knows
    devices: Indices
    time: Floats | None

    @classmethod
    def of(
        cls,
        table: Table,
        spec: TaskSpec,
        y: np.ndarray,
        usable: np.ndarray,
        devices: Indices,
        group: Indices | None = None,
    ) -> Self:
        schema, timing = spec.schema, spec.schema.timing
        timed = timing and (timing.lags or key(timing.column) in table.columns)
        time = times_of(table, timing.column, devices) if timing and timed else None
        x = values_of(table, schema) if schema.has_windows else inputs(table, spec)
        rows = Examples(x, y, None if group is None else group.astype(np.int64))
        return cls(table, spec, rows, usable, devices, time)

    def warn_of_times(self) -> None:
        if self.time is not None and self.spec.schema.has_windows:
            _warn_of_times(self.table, self.time, self.devices)

    def part(self, rows: Indices, *, training: bool) -> tuple[ArrayRows, Indices]:
        """Make examples from these rows alone, in order of time if there is one. Also return each one's table row."""
        if self.spec.schema.has_windows:
            parts = [self._windows(rows[own], training) for own in groups(self.devices[rows], 1) if len(own)]
            windows, ends = zip(*parts or [self._windows(rows, training)], strict=True)
            return joined_windows(windows), np.concatenate(ends)
        rows = rows[self.usable[rows]]
        if self.time is not None and training:  # nothing shows that a row without a time lies before the test rows
            absent = np.isnan(self.time[rows])
            _warn_of_absent_times(self.table, rows[absent])
            rows = rows[~absent]
        if self.time is not None and len(rows):
            x, y = self.rows.x[rows].reshape(len(rows), -1), self.rows.y[rows]
            rows = rows[in_order(np.nan_to_num(self.time[rows], nan=-1e300), x, y)]
        elif len(rows) == len(self.rows) and (np.diff(rows) == 1).all():
            return tamed(self.rows, self.table, self.spec) if training else self.rows, rows
        some = self.rows.take(rows)
        return tamed(some, self.table, self.spec) if training else some, rows

    def _windows(self, rows: Indices, training: bool) -> tuple[Windows[np.ndarray], Indices]:
        assert self.time is not None
        rows = rows[~np.isnan(self.time[rows])]
        spec, some = self.spec, self.rows.take(rows)
        values: Values = some.x
        y = np.where(usable := self.usable[rows], some.y, -1 if spec.classes else np.nan)
        order = in_order(self.time[rows], values, y)  # before any is clipped, as a device sorts its snapshot
        if training:
            y[usable] = tamed(Examples(some.y[usable], some.y[usable]), self.table, spec).y
        if spec.schema.past and not spec.classes:
            tame_past(values, some.y, y, spec)
        windows = labelled(Log(spec.schema, self.time[rows[order]], values[order]), y[order])
        return windows, rows[order[windows.numbers]]


def tame_past(values: Values, y: np.ndarray, clipped: np.ndarray, spec: TaskSpec) -> None:
    """Clip extreme labels in the log's values too, in place, since they are just as harmful as inputs."""
    wild = (clipped < y) | (clipped > y)
    values[wild, -1] = clipped[wild] * (spec.scale / spec.schema.features[-1].scale)


def _warn_of_absent_times(table: Table, rows: Indices) -> None:
    if len(rows):
        log.warning("skipped %d rows without a time, the first at %s", len(rows), table.place(int(rows.min())))


def _warn_of_times(table: Table, time: Floats, devices: Indices) -> None:
    _warn_of_absent_times(table, np.flatnonzero(absent := np.isnan(time)))
    moments = sum(len(np.unique(time[own])) for own in groups(devices, 1))
    if 1.5 * moments < (~absent).sum():
        log.warning(
            "%s: many rows of one device have the same time, and a window holds one row of each moment. If they are of "
            "several devices, name their column in data.device", table.path,
        )  # fmt: skip
