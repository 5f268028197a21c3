"""The user's own files, read and cut up for a trial."""

import dataclasses
import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import msgspec
import numpy as np
import torch
from torch import Tensor

from fedtier.common.errors import InputError
from fedtier.common.examples import Examples, Rows, Task
from fedtier.common.settings import Data, Settings
from fedtier.data.cutting import groups, held_out, public_rows
from fedtier.data.devices import Owners, owners_of
from fedtier.data.drift import oddities
from fedtier.data.encoding import column_misfits, examples, inputs, labels, lacks, misfits, reading_for
from fedtier.data.files import find, read
from fedtier.data.inference import infer_task, label_name, task_kind
from fedtier.data.levels import level, levels_of
from fedtier.data.partition import made_up
from fedtier.data.stacking import stack, take
from fedtier.data.table import Reading, Table, key

log = logging.getLogger(__name__)
TEST_SHARE = 0.2


@dataclass(frozen=True)
class Cut:
    """Row numbers into `tables`, laid end to end. No row is in two places."""

    tables: list[Table]
    reading: Reading
    task: Task
    test: Rows  # none if `data.test` is a path
    public: Rows  # none if `data.public` is a path
    devices: dict[str, Rows]
    sites: list[str] | None  # of each device; None if the partition is made up


class _MisfitsError(Exception):
    """Some devices' files do not fit."""

    def __init__(self, problems: dict[int, list[str]]) -> None:
        self.problems = problems  # by the table's number


def reading_of(settings: Data, start: Task | None = None) -> Reading:
    names = [label_name(settings), settings.device, settings.site, *settings.categories]
    spelt = frozenset(key(name) for name in names if name is not None) | {"device", "site"}
    skipped = frozenset(map(key, settings.drop)) - spelt
    if start:
        known = reading_for(start)
        return dataclasses.replace(
            known,
            missing=known.missing + settings.missing_spellings(),
            dates=settings.dates or known.dates,
            decimal=settings.decimal or known.decimal,
            spelt=known.spelt | spelt,
            skipped=skipped,
        )
    image = (settings.image[0], settings.image[1], settings.image[2]) if settings.image else None
    return Reading(
        settings.missing_spellings(),
        settings.dates,
        settings.decimal,
        spelt,
        skipped,
        image=image,
        label=label_name(settings),
    )


def read_all(source: str, reading: Reading) -> Table:
    """Files that are one table together, such as the public data."""
    tables = [read(path, reading) for path in find(source)]
    wanted = {name: column.name for table in tables for name, column in table.columns.items()}
    if problems := [
        lacks(table, absent) for table in tables if (absent := [wanted[n] for n in wanted if n not in table.columns])
    ]:
        raise InputError(*problems[:10])
    whole = stack(tables)
    doubts = {name: doubt for table in tables for name, column in table.columns.items() if (doubt := column.doubt)}
    columns = {name: dataclasses.replace(column, doubt=doubts.get(name, "")) for name, column in whole.columns.items()}
    return dataclasses.replace(whole, columns=columns)


def check_names(table: Table, settings: Data, *, whole: bool) -> None:
    """Every column that a setting names must be there. Only the `whole` source need name devices and sites."""
    named = {"data.label": [label_name(settings)], "data.categories": settings.categories}
    if whole:
        named |= {"data.device": [settings.device], "data.site": [settings.site], "data.drop": settings.drop}  # type: ignore[list-item]
    absent = {
        setting: [n for n in names if n is not None and key(n) not in {*table.columns, *table.skipped}]
        for setting, names in named.items()
    }
    if problems := [f"{setting}: {lacks(table, names)}" for setting, names in absent.items() if names]:
        raise InputError(*problems)


def raw_labels(table: Table, settings: Data, start: Task | None) -> tuple[Tensor, Rows]:
    """The labels before any schema, for cutting class-wise, and the rows that have one."""
    column = table.columns[key(label_name(settings))]
    if start.classes if start else task_kind(column, settings) == "classification":
        codes = levels_of(column).codes
        rows = np.flatnonzero(codes >= 0)
        y = torch.from_numpy(codes[rows].astype(np.int64))
    else:
        rows = np.flatnonzero(~np.isnan(column.numbers))
        y = torch.from_numpy(column.numbers[rows])
    if not len(rows):
        problems = list(column_misfits(table, column, "number"))
        raise InputError(
            *problems or [f"{table.path}: no row has a label in column {column.name!r}. Check data.label."]
        )
    return y, rows


def task_from(public: Table, settings: Data, start: Task | None) -> Task:
    """For public data in files of its own."""
    check_names(public, settings, whole=False)
    y, rows = raw_labels(public, settings, start)
    return start or infer_task(take(public, rows), settings, y.is_floating_point())


def with_shares(task: Task, y: Tensor, settings: Data) -> Task:
    """Note how common each class is, so that training can weigh it and probabilities can undo that."""
    if not task.classes or not settings.balance:
        return msgspec.structs.replace(task, shares=())
    counts = torch.bincount(y, minlength=len(task.classes)).double().clamp(min=0.5)
    if settings.shares:
        given = {level(name): share for name, share in settings.shares.items()}
        if absent := [name for name in task.classes if level(name) not in given]:
            raise InputError(f"data.shares lacks the classes {', '.join(absent):.200}. Give every class a share.")
        counts = torch.tensor([given[level(name)] for name in task.classes], dtype=torch.float64)
    return msgspec.structs.replace(task, shares=tuple((counts / counts.sum()).tolist()))


def cut_source(settings: Settings, known: Task | None) -> Cut:
    """`known` is the task, if an earlier run or public files have settled it."""
    data, paths = settings.data, find(str(settings.data.source))
    reading = reading_of(data, known)
    elsewhere = {
        path.resolve() for other in (data.public, data.test) if isinstance(other, str) and other for path in find(other)
    }
    if not (paths := [path for path in paths if path.resolve() not in elsewhere]):
        raise InputError("data.source holds only the public or test rows. No row may be in two places.")
    tables, problems = [], {}
    for path in paths:
        try:
            tables.append(read(path, reading))
        except InputError as error:
            problems[path] = list(error.problems)
    while True:
        # The run goes on without a device whose file does not fit. When most do not, the fault lies elsewhere.
        if problems and (data.device or 2 * len(problems) >= len(paths)):
            raise InputError(*[problem for found in problems.values() for problem in found][:20])
        try:
            cut = _cut(tables, reading, settings, known)
        except _MisfitsError as error:
            problems |= {tables[number].path: found for number, found in error.problems.items()}
            tables = [table for number, table in enumerate(tables) if number not in error.problems]
            continue
        for path, found in problems.items():
            log.warning("the device of %s stays out: %s", path.name, " ".join(found))
        return cut


def _cut(tables: list[Table], reading: Reading, settings: Settings, known: Task | None) -> Cut:
    data = settings.data
    _check_columns(tables, data, known)
    whole = stack(tables)
    check_names(whole, data, whole=True)
    owners = owners_of(whole, tables, data)
    y, rows = raw_labels(whole, data, known)

    share = TEST_SHARE if data.test is None else data.test
    tested = (
        np.zeros(len(y), bool)
        if isinstance(share, str)
        else held_out(y, owners.of_rows[rows], owners.sites, share, settings)
    )
    test, rest, y = rows[tested], rows[~tested], y[torch.from_numpy(~tested)]
    taken = np.empty(0, np.int64) if isinstance(data.public, str) else public_rows(y, settings)
    # With no public rows at all, which only a trial can do, the devices' rows stand in for them.
    basis = rest[taken] if len(taken) else rest[:: max(1, len(rest) // 100_000)]
    task = known or infer_task(take(whole, basis), data, y.is_floating_point())
    if problems := {number: found for number, table in enumerate(tables) if (found := misfits(table, task))}:
        raise _MisfitsError(problems)

    left = np.ones(len(rest), bool)
    left[taken] = False
    devices, sites = _devices(rest[left], y[torch.from_numpy(left)], owners, settings)
    return Cut(tables, reading, task, test, rest[taken], devices, sites)


def _check_columns(tables: Sequence[Table], settings: Data, known: Task | None) -> None:
    """A file needs the columns of the schema or, while there is none, those that at least half of the files have."""
    if known:
        problems = {number: found for number, table in enumerate(tables) if (found := misfits(table, known))}
    else:
        counts = Counter(name for table in tables for name in table.columns)
        wanted = [
            name for name, count in counts.items() if 2 * count >= len(tables) and name not in map(key, settings.drop)
        ]
        problems = {
            i: [lacks(table, absent)]
            for i, table in enumerate(tables)
            if (absent := [n for n in wanted if n not in table.columns])
        }
        if rare := [name for name, count in counts.items() if 2 * count < len(tables)]:
            log.warning("left out, for most files lack them: the columns %.300s", ", ".join(map(repr, rare)))
    if problems:
        raise _MisfitsError(problems)


def _devices(rows: Rows, y: Tensor, owners: Owners, settings: Settings) -> tuple[dict[str, Rows], list[str] | None]:
    if not owners.known:
        return {name: rows[share] for name, share in made_up(y, settings).items()}, None
    if idle := [f"data.{name}" for name in ("dirichlet", "labels") if getattr(settings.data, name)]:
        raise InputError(f"{idle[0]} makes up a partition, but the data has devices of its own. Remove it.")
    shares = groups(owners.of_rows[rows], len(owners.names))
    kept = [number for number, share in enumerate(shares) if len(share)]
    if settings.topology.devices not in (None, len(kept)):
        raise InputError(
            f"topology.devices = {settings.topology.devices}, but the data has {len(kept)}. Remove the setting."
        )
    return {owners.names[number]: rows[shares[number]] for number in kept}, [owners.sites[number] for number in kept]


def encode_cut(cut: Cut) -> tuple[Examples, Examples, dict[str, Examples]]:
    """The test rows, the public rows, and each device's."""
    whole, task = stack(cut.tables), cut.task
    y, usable = labels(whole, task, "data.source")
    everything = Examples(inputs(whole, task), y)
    odd: dict[tuple[str, str], list[str]] = {}
    for name, rows in cut.devices.items() if cut.sites else ():
        for column, what, _ in oddities(whole, task.schema, rows):
            odd.setdefault((column, what), []).append(name)
    for (column, what), names in odd.items():
        more = f" and {len(names) - 5} more" if len(names) > 5 else ""
        log.warning("column %r %s on %s%s", column, what, ", ".join(map(repr, names[:5])), more)

    def part(rows: Rows) -> Examples:
        return everything.take(rows[usable[rows]])

    return part(cut.test), part(cut.public), {name: part(rows) for name, rows in cut.devices.items()}


def file_examples(source: str, task: Task, *, growing: bool = False) -> Examples:
    """The labelled rows of a file or folder, for a task that is known. Odd columns are named in the log."""
    table = read_all(source, reading_for(task, growing=growing))
    rows, _ = examples(table, task)
    warn_of_oddities(table, task)
    return rows


def warn_of_oddities(table: Table, task: Task) -> None:
    for column, what, values in oddities(table, task.schema):
        log.warning("%s: column %r %s (%s). Check its units and its sensor", table.path, column, what, values)
