"""Which files of `data.source` take part in a trial. One that does not fit stays out, and says why."""

import logging
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeVar

from fedtier.common.config.settings import Data
from fedtier.common.errors import InputError
from fedtier.common.task.spec import TaskSpec
from fedtier.data.files import find, read
from fedtier.data.reading import MOST_PROBLEMS, reading_of
from fedtier.data.schema.encoding import lacks, misfits
from fedtier.data.table import Table, key

log = logging.getLogger(__name__)
T = TypeVar("T")


class _MisfitsError(Exception):
    def __init__(self, problems: dict[Path, list[str]]) -> None:
        self.problems = problems


def with_fitting_files(settings: Data, known: TaskSpec | None, work: Callable[[list[Table]], T]) -> T:
    """The result of `work` on the source's tables. If it calls `admit` and some fail, it starts again without them."""
    paths, reading = _paths(settings), reading_of(settings, known)
    tables, problems = [], dict[Path, list[str]]()
    for path in paths:
        try:
            tables.append(read(path, reading))
        except InputError as error:
            problems[path] = list(error.problems)
    while True:
        # When most do not fit, the fault lies elsewhere. With data.device, a file is not a device.
        if problems and (settings.device or 2 * len(problems) >= len(paths)):
            raise InputError(*[problem for found in problems.values() for problem in found][:MOST_PROBLEMS])
        try:
            if known:
                admit(tables, known)
            rare = [] if known else _check_columns(tables, settings)
            result = work(tables)
            break
        except _MisfitsError as error:
            problems |= error.problems
            tables = [table for table in tables if table.path not in problems]
    for path, found in problems.items():
        log.warning("the device of %s stays out: %s", path.name, " ".join(found))
    for table in tables:
        if not table.rows:
            log.warning("%s has no rows, and stays out", table.path)
    if rare:
        log.warning("left out, for most files lack them: the columns %.300s", ", ".join(map(repr, rare)))
    return result


def admit(tables: Sequence[Table], spec: TaskSpec) -> None:
    if problems := {table.path: found for table in tables if (found := misfits(table, spec))}:
        raise _MisfitsError(problems)


def _paths(settings: Data) -> list[Path]:
    others = [other for other in (settings.public, settings.test) if isinstance(other, str) and other]
    elsewhere = {path.resolve() for other in others for path in find(other)}
    if paths := [path for path in find(str(settings.source)) if path.resolve() not in elsewhere]:
        return paths
    raise InputError("data.source holds only the public or test rows. No row may be in two places.")


def _check_columns(tables: Sequence[Table], settings: Data) -> list[str]:
    """With no schema yet, a file needs the columns that at least half of the files have. Returns the other ones."""
    dropped = set(map(key, settings.drop))
    spelt = {name: column.name for table in tables for name, column in table.columns.items()}
    counts = Counter(name for table in tables for name in table.columns if name not in dropped)
    usual = [name for name, count in counts.items() if 2 * count >= len(tables)]
    absent = [(table, [spelt[name] for name in usual if name not in table.columns]) for table in tables]
    if problems := {table.path: [lacks(table, names)] for table, names in absent if names}:
        raise _MisfitsError(problems)
    return [spelt[name] for name in counts if name not in usual]
