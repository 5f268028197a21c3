"""From a device's files to its snapshot. Each piece is sorted by itself, and the sorted pieces are merged."""

import logging
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import IO

import numpy as np
import xxhash

from fedtier.common.config.settings import Data
from fedtier.common.storage.blocks import BLOCK_ROWS, Matrix, Span, packed, read_block
from fedtier.common.storage.files import atomically, digest_of, writing
from fedtier.common.task.log import in_order
from fedtier.common.task.schema import CLIP
from fedtier.common.task.selection import LARGE
from fedtier.common.task.spec import TaskSpec
from fedtier.data.excerpts import Excerpting, Excerpts
from fedtier.data.reading import fitting
from fedtier.data.schema.clock import seconds
from fedtier.data.schema.drift import warn_of_oddities
from fedtier.data.schema.encoding import check_no_class_is_lost, label_values, labels, reading_for
from fedtier.data.schema.inputs import cells_of, inputs
from fedtier.data.schema.levels import levels_of
from fedtier.data.schema.outliers import Amounts
from fedtier.data.snapshots.index import CELLS, DEVICE, GROUP, LABEL, TIME, Index, Part, table_of
from fedtier.data.splits.subjects import with_group
from fedtier.data.streaming import Stream
from fedtier.data.table import Floats, Table, key
from fedtier.data.unlabelled import blinded
from fedtier.data.windows import values_of

log = logging.getLogger(__name__)
MERGED = 1 << 18  # numbers that are taken in at a time
_Blocks = list[tuple[tuple[float, float], Span]]  # with the device and the time of each one's first row


@dataclass(frozen=True)
class _Sorted:
    """The pieces, each in order."""

    blocks: _Blocks
    timed: bool
    excerpts: Excerpts
    skipped: dict[str, tuple[int, str]]  # by what the rows lack: how many do, and where the first is


def scratch_of(path: Path) -> Path:
    """The scratch file lies beside the snapshot, since a small board's temporary folder is often in memory."""
    return path.with_name(f".{path.name}.unsorted")


def write_snapshot(path: Path, source: str, spec: TaskSpec, grouping: Data | None, lengths: Mapping[str, int]) -> Index:
    """With `grouping`, single rows get their groups. `lengths` limits each file's rows, as in `Stream`."""
    schema, scratch = spec.schema, scratch_of(path)
    grouping = None if schema.has_windows else grouping
    group = key(grouping.group or "") if grouping else ""
    reading = reading_for(spec, growing=True)
    stream = Stream(source, replace(reading, spelt=reading.spelt | {group} - {""}), known=True, lengths=lengths)
    try:
        found = stream.fold(partial(_sorted, scratch, spec, group))
        if grouping and grouping.group is None:
            guess = with_group(grouping.model_copy(update={"label": schema.label}), found.excerpts.even).group
            if group := key(guess or ""):
                del found  # as below
                found = stream.fold(partial(_sorted, scratch, spec, group))
        _warn(found, spec)
        blocks, timed, grouped = found.blocks, found.timed, group in found.excerpts.even.columns
        del found  # which may hold the whole log
        with atomically(path) as file:
            parts = _written(file, _merged(scratch, blocks, timed, spec), spec)
    finally:
        with writing(scratch):
            scratch.unlink(missing_ok=True)
    return Index(digest_of(path), parts, timed, grouped, stream.lengths)


def _warn(found: _Sorted, spec: TaskSpec) -> None:
    some = found.excerpts.even
    warn_of_oddities(some, spec.schema)
    if found.excerpts.whole:
        labels(some, spec, str(some.path))
    for what, (count, place) in found.skipped.items():
        if what == "time" or not found.excerpts.whole:
            log.warning("%s: skipped %d rows without a %s, the first at %s", some.path, count, what, place)


def _identities(table: Table, names: Iterable[str]) -> Floats:
    """A hash of each row's levels in those columns, which is the same in every piece. NaN where one is missing."""
    found = np.zeros(table.rows)
    for name in names:
        levels = levels_of(table.columns[name])
        hashes = [xxhash.xxh3_64_intdigest(f"{name}\0{level}".encode()) >> 14 for level in levels.keys]
        found += np.array([*hashes, np.nan, np.nan])[levels.codes]
    return found


def _put(file: IO[bytes], values: Matrix) -> Span:
    return file.tell(), file.write(packed(values))


def _sorted(scratch: Path, spec: TaskSpec, group: str, pieces: Iterable[Table]) -> _Sorted:
    schema, timing = spec.schema, spec.schema.timing
    column, owners = (key(timing.column), list(map(key, timing.owners))) if timing else ("", [])
    window = len(timing.lags) or None if timing else None
    data = Data(label=schema.label, window=window, task="anomaly" if spec.anomaly else None)
    excerpting, blocks, skipped = Excerpting(data), [], dict[str, tuple[int, str]]()
    done, timed = 0, False
    with writing(scratch), scratch.open("wb") as file:
        for piece in pieces:
            check_no_class_is_lost(fitting([piece], spec), spec)
            excerpting.add(blinded(piece, data))
            y, usable = label_values(piece, spec)
            numbers = np.arange(done, done + piece.rows)
            timed = timed if done else column in piece.columns
            done += piece.rows
            rows = np.zeros((CELLS + len(schema.features), piece.rows))
            rows[LABEL], rows[CELLS:] = np.where(usable, y, np.nan), cells_of(piece, schema)
            rows[TIME] = seconds(piece.columns[column]) if column in piece.columns and timed else numbers
            if schema.has_windows and owners and owners[-1] in piece.columns:
                rows[DEVICE] = np.nan_to_num(_identities(piece, piece.columns.keys() & owners))
            if group in piece.columns:  # a row with no value is a group by itself
                rows[GROUP] = np.where(np.isnan(found := _identities(piece, [group])), -1 - numbers, found)
            lacking = {"label that the model knows": ~usable, "time": np.isnan(rows[TIME])}
            for what in (what for what, mask in lacking.items() if mask.any()):
                count, place = skipped.get(what) or (0, piece.place(int(lacking[what].argmax())))
                skipped[what] = count + int(lacking[what].sum()), place
            kept = np.flatnonzero(~lacking["time"] & (usable | schema.has_windows))
            kept = kept[np.lexsort((rows[TIME, kept], rows[DEVICE, kept]))]
            for at in range(0, len(kept), BLOCK_ROWS):
                block = rows[:, kept[at : at + BLOCK_ROWS]]
                blocks.append(((block[DEVICE, 0], block[TIME, 0]), _put(file, block)))
    return _Sorted(blocks, timed, excerpting.result(), skipped)


def _merged(scratch: Path, blocks: _Blocks, timed: bool, spec: TaskSpec) -> Iterator[Matrix]:
    """All rows in order. Each part is of one device, and has every row of its moments."""
    blocks, waiting = sorted(blocks), np.empty((CELLS + len(spec.schema.features), 0))
    step = MERGED // (BLOCK_ROWS * len(waiting)) + 1
    for at in range(0, len(blocks), step):
        waiting = np.hstack([waiting, *(read_block(scratch, span) for _, span in blocks[at : at + step])])
        device, time = blocks[at + step][0] if at + step < len(blocks) else (np.inf, np.inf)
        ready = (waiting[DEVICE] < device) | ((waiting[DEVICE] == device) & (waiting[TIME] < time))
        rows, waiting = waiting[:, ready], waiting[:, ~ready]
        for device in np.unique(rows[DEVICE]):
            own = rows[:, rows[DEVICE] == device]
            own = own[:, _order(own, spec)]
            if not timed:
                own[TIME] = np.nan
            yield own


def _order(rows: Matrix, spec: TaskSpec) -> np.ndarray:
    """Return the same order of rows as `Encoded.part` gives."""
    order = np.argsort(rows[TIME], kind="stable")
    if np.diff(rows[TIME, order]).all():
        return order
    table = table_of(rows[CELLS:], spec.schema)
    values = values_of(table, spec.schema) if spec.schema.has_windows else inputs(table, spec)
    return in_order(rows[TIME], values, np.nan_to_num(rows[LABEL], nan=-1) if spec.classes else rows[LABEL])


def _written(file: IO[bytes], merged: Iterable[Matrix], spec: TaskSpec) -> list[Part]:
    parts = []
    for _, own in groupby(merged, lambda rows: rows[DEVICE, 0]):
        part, amounts, moment, before = Part(), Amounts(), -1, np.nan
        for block in _in_blocks(own):
            time = np.where(np.isnan(block[TIME]), part.rows + np.arange(block.shape[1]), block[TIME])
            moments = moment + np.cumsum(time != np.append(before, time[:-1]), dtype=np.float64)
            moment, before, part.rows = moments[-1], time[-1], part.rows + len(time)
            part.times.append(_put(file, time[None]))
            part.moments.append(_put(file, moments[None]))
            part.labels.append(_put(file, block[[LABEL, GROUP]]))
            part.cells.append(_put(file, block[CELLS:]))
            part.first_times.append(float(time[0]))
            part.first_moments.append(float(moments[0]))
            amounts.add(block[LABEL])
        if not (spec.classes or spec.anomaly):
            part.bounds = (-CLIP, CLIP) if spec.rows_apart else amounts.bounds()
        if not (spec.classes or spec.anomaly) and part.rows > LARGE and (wild := amounts.wild()):
            log.warning(
                "%d labels in column %r lie far from all others. Correct them if they are slips, or list a code for no "
                "value in data.missing", wild, spec.schema.label,
            )  # fmt: skip
        parts.append(part)
    return parts


def _in_blocks(parts: Iterable[Matrix]) -> Iterator[Matrix]:
    rest = None
    for rows in parts:
        rest = rows if rest is None else np.hstack([rest, rows])
        while rest.shape[1] > BLOCK_ROWS:
            yield rest[:, :BLOCK_ROWS]
            rest = rest[:, BLOCK_ROWS:]
    if rest is not None:
        yield rest
