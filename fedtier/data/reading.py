"""Files read as the settings or a known task say: the public rows, the test rows, a deployed device's."""

import dataclasses
import logging
from collections.abc import Sequence

import numpy as np

from fedtier.common.config.settings import Data
from fedtier.common.errors import InputError
from fedtier.common.task.examples import ArrayRows, Examples, Indices
from fedtier.common.task.sampling import are_amounts
from fedtier.common.task.spec import TaskSpec
from fedtier.data.encoded import Encoded
from fedtier.data.files import find, read
from fedtier.data.schema.drift import warn_of_oddities
from fedtier.data.schema.encoding import (
    check_no_class_is_lost,
    labels,
    lacks,
    misfits,
    reading_for,
)
from fedtier.data.schema.inference import infer_spec, label_name, raw_labels
from fedtier.data.schema.inputs import inputs
from fedtier.data.schema.levels import levels_of
from fedtier.data.schema.notation import agreed, stated
from fedtier.data.splits.chronology import ordered, with_time
from fedtier.data.splits.subjects import group_numbers, names_subjects, with_group
from fedtier.data.stacking import groups, stack, take
from fedtier.data.table import Reading, Table, key
from fedtier.data.timing import Pace, fleet_pace, owners_in, with_timing
from fedtier.data.unlabelled import blinded, with_label
from fedtier.data.windows import devices_by, windows_of

log = logging.getLogger(__name__)
MOST_PROBLEMS = 20


@dataclasses.dataclass(frozen=True)
class Labelled:
    files: list[Table]
    whole: Table  # `files` end to end
    rows: ArrayRows
    usable: Indices  # which rows of `whole` those are, or where in it those windows end


def reading_of(settings: Data, known: TaskSpec | None = None, *, growing: bool = False) -> Reading:
    names = [label_name(settings), settings.device, settings.site, settings.group, *settings.categorical]
    spelt = frozenset(key(name) for name in names if name is not None) | {"device", "site"}
    timing = known and known.schema.timing
    skipped = frozenset(map(key, settings.drop)) - spelt - {key(settings.time or (timing and timing.column) or "")}
    if settings.group is None:  # a subject's id keeps its rows together, even if it is dropped
        skipped -= {key(name) for name in settings.drop if names_subjects(name)}
    owners = frozenset(key(name) for name in (settings.device, settings.site) if name is not None)
    if known:
        reading = reading_for(known)
    else:
        reading = Reading(
            settings.missing_spellings(),
            settings.dates,
            settings.decimal,
            image=(settings.image[0], settings.image[1], settings.image[2]) if settings.image else None,
            ids=settings.integers == "ids",
            label=label_name(settings),
            header=settings.header,
            notations=stated(settings),
        )
    spelt |= reading.spelt
    reading = dataclasses.replace(reading, spelt=spelt, skipped=skipped, owners=owners, growing=growing)
    return dataclasses.replace(reading, released=settings.released)


def check_names(table: Table, settings: Data, *, whole: bool) -> None:
    """Every column that a setting names must be there. Only the `whole` source need name devices and sites."""
    optional = settings.finds_anomalies and (not whole or label_name(settings) == "label")
    named: dict[str, Sequence[str | None]] = {
        "data.label": [] if optional else [label_name(settings)],
        "data.categories": settings.categories,
        "data.values": [*settings.values],
        "data.time": [settings.time or None] if whole or settings.has_windows else [],
    }
    if whole:
        named |= {"data.device": [settings.device], "data.site": [settings.site], "data.drop": settings.drop}
        named |= {
            "data.group": [settings.group or None],
            "data.missing": sorted(settings.missing_by_column.keys() - {"*"}),
        }
    absent = {
        setting: [n for n in names if n is not None and key(n) not in {*table.columns, *table.skipped}]
        for setting, names in named.items()
    }
    if problems := [f"{setting}: {lacks(table, names)}" for setting, names in absent.items() if names]:
        raise InputError(*problems)


def public_examples(source: str, settings: Data, start: TaskSpec | None) -> tuple[TaskSpec, ArrayRows] | None:
    """Read public files, which settle the task unless an earlier run has. Return None if they have no labels."""
    tables = [blinded(table, settings) for table in _public_tables(source, settings, start)]
    name = key(start.schema.label if start else label_name(settings))
    labelled = any(name in table.columns and levels_of(table.columns[name]).keys for table in tables)
    if not labelled and any(table.rows for table in tables):
        return None
    if not start:
        wanted = {name: column.name for table in tables for name, column in table.columns.items()}
        absent = [(table, [wanted[name] for name in wanted if name not in table.columns]) for table in tables]
        if problems := [lacks(table, names) for table, names in absent if names]:
            raise InputError(*problems[:MOST_PROBLEMS])
        check_names(whole := stack(tables), settings, whole=False)
        start = _spec_of_public(tables, whole, settings)
    return start, _labelled(tables, fitting(tables, start), start, training=True).rows


def _spec_of_public(tables: Sequence[Table], whole: Table, settings: Data) -> TaskSpec:
    y, rows = raw_labels(whole, settings, None)
    data, pace = with_group(settings, whole), Pace()
    if not data.time or key(data.time) in whole.columns:
        devices = devices_in(tables, whole, owners_in(data))
        data = with_time(data, whole, devices)
        order = ordered(whole, data, devices) if data.time else rows
        rows, pace = order[np.isin(order, rows)], fleet_pace(whole, data, groups(devices, 1))
    return with_timing(infer_spec(take(whole, rows), data, are_amounts(y)), data, pace)


def devices_in(files: Sequence[Table], whole: Table, owners: Sequence[str]) -> Indices:
    """Number each row's device by the columns that name devices or, without those, by its file."""
    if owners and key(owners[-1]) in whole.columns:
        return devices_by(whole, owners)
    return np.arange(len(files)).repeat([table.rows for table in files])


def _labelled(files: list[Table], whole: Table, spec: TaskSpec, *, training: bool, own: bool = False) -> Labelled:
    """A device's `own` files are one log."""
    timing = spec.schema.timing
    devices = devices_in([whole] if own else files, whole, timing.owners if timing else ())
    encoded = Encoded.of(whole, spec, *labels(whole, spec, str(whole.path)), devices)
    encoded.warn_of_times()
    return Labelled(files, whole, *encoded.part(np.arange(whole.rows), training=training))


def _public_tables(source: str, settings: Data, known: TaskSpec | None) -> list[Table]:
    reading = reading_of(settings, known)
    return agreed([read(path, reading) for path in find(source)], reading, known=bool(known))


def unlabelled_examples(source: str, settings: Data, spec: TaskSpec) -> Examples[np.ndarray]:
    """Read public files that have no labels, and give their rows zeros as labels."""
    whole = fitting(tables := _public_tables(source, settings, spec), spec, labelled=False)
    log.warning("data.public has no labels in a column %r, so its rows serve as inputs alone", spec.schema.label)
    if spec.schema.has_windows:
        devices = devices_in(tables, whole, owners_in(settings))
        return _with_zeros(windows_of(whole, spec.schema, devices=devices)[0].x, spec)
    return _with_zeros(inputs(whole, spec), spec)


def no_rows(spec: TaskSpec) -> Examples[np.ndarray]:
    return _with_zeros(np.empty((0, *spec.stored_shape), spec.array_dtype), spec)


def _with_zeros(x: np.ndarray, spec: TaskSpec) -> Examples[np.ndarray]:
    return Examples(x, np.zeros(len(x), np.int64 if spec.classes else np.float32))


def warn_of_overlap(public: str, test: str) -> None:
    if both := {path.resolve() for path in find(public)} & {path.resolve() for path in find(test)}:
        log.warning("%s is in both data.public and data.test, so the metrics flatter. Keep the two apart", min(both))


def file_examples(source: str, spec: TaskSpec, *, growing: bool = False, grouping: Data | None = None) -> ArrayRows:
    """`growing` marks a device's own files, which it trains on. With `grouping`, the rows get their groups."""
    reading = reading_for(spec, growing=growing)
    if grouping and grouping.group:
        reading = dataclasses.replace(reading, spelt=reading.spelt | {key(grouping.group)})
    found = labelled_files(source, spec, reading)
    if not growing:
        return found.rows
    check_no_class_is_lost(found.whole, spec)
    if not isinstance(rows := found.rows, Examples):
        return rows
    data = grouping and grouping.model_copy(update={"label": spec.schema.label})
    data = data and with_group(data, blinded(found.whole, data))
    group = group_numbers(found.whole, data) if data and key(data.group or "") in found.whole.columns else None
    return rows if group is None else dataclasses.replace(rows, group=group[found.usable].astype(np.int64))


def rows_to_score(file: str, spec: TaskSpec) -> ArrayRows:
    if not len(rows := file_examples(file, spec)):
        raise no_usable_rows(file, spec)
    return rows


def no_usable_rows(place: str, spec: TaskSpec | None, *, anomalies: bool = False, time: str = "") -> InputError:
    if anomalies or (spec and spec.anomaly):  # these need no label
        return InputError(f"{place} has no rows that can be used. Check the file.")
    later = " at data.horizon after it" if spec and spec.schema.past else ""
    column = f"column {spec.schema.label!r}" if spec else "the label column"
    if time := time or (spec.schema.timing.column if spec and spec.schema.timing else ""):
        column += f", and that column {time!r} has times"
    return InputError(f"{place}: no row has a label that the model knows{later}. Check {column}.")


def labelled_files(source: str, spec: TaskSpec, reading: Reading) -> Labelled:
    """The labelled rows of a file or folder, for a task that is known. Odd columns are named in the log."""
    files = agreed([read(path, reading) for path in find(source)], reading, known=True)
    whole = fitting(files, spec)
    warn_of_oddities(whole, spec.schema)
    return _labelled(files, whole, spec, training=reading.growing, own=reading.growing)


def fitting(tables: Sequence[Table], spec: TaskSpec, *, labelled: bool = True) -> Table:
    """Check each file and then stack them. Once stacked, one file's dates would pass for another's numbers."""
    if problems := [problem for table in tables for problem in misfits(table, spec, labelled=labelled)]:
        raise InputError(*problems[:MOST_PROBLEMS])
    return stack([with_label(table, spec.schema.label) for table in tables] if spec.anomaly else tables)
