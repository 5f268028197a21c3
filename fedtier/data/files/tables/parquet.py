"""Parquet. Numbers and times are taken as stored; text is read as in any other table."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

from fedtier.common.errors import InputError
from fedtier.data.files import limits
from fedtier.data.files.tables import sql
from fedtier.data.files.tables.header import column_names, expected
from fedtier.data.files.tables.sheet import SAMPLE, Sheet
from fedtier.data.table import Reading

SMALL = 20_000  # rows
PIECE = 2**20  # cells that are read at a time from a log


def _stored(column: str, kind: str) -> tuple[str, str] | None:
    """SQL for its number and what kind of time that is; None for anything but numbers and times."""
    if kind.endswith(("int", "integer")) or kind in ("float", "double", "decimal"):
        return f"{column}::DOUBLE", ""
    if kind == "interval":
        return f"epoch({column})", ""
    if kind == "date" or kind.startswith("time"):
        return f"epoch({column})", "date" if kind == "date" or kind.startswith("timestamp") else "clock"
    return None


def sheets(cursor: sql.Cursor, path: Path, reading: Reading, *, whole: bool) -> Iterator[Sheet]:
    """The `whole` file, or else one piece after another."""
    file = sql.file(path)
    source = f"read_parquet({file}, hive_partitioning = false)"
    described = cursor.execute(f"SELECT * FROM {source} LIMIT 0").description
    leaves = cursor.execute(f"SELECT name FROM parquet_schema({file})").fetchall()[1:]
    # DuckDB renames columns that differ only in case, which the schema of a flat file still shows.
    spelt = [column[0] for column in (leaves if len(leaves) == len(described) else described)]
    names = column_names(spelt, str(path), expected(reading))
    count = cursor.execute(f"SELECT count(*) FROM {source}").fetchall()[0][0]
    if whole and 8 * count * len(names) > limits.UNPACKED:
        raise InputError(f"{path}: unpacks to more than the limit of {limits.UNPACKED:,} bytes. Split it.")
    every = range(len(names))
    texts = ", ".join(f"v{i}::VARCHAR AS c{i}" for i in every)
    columns = f"AS stored({', '.join(f'v{i}' for i in every)})"
    rows = f"SELECT *, {texts} FROM {source} {columns}"
    typed = {i: stored for i in every if (stored := _stored(f"v{i}", described[i][1].id))}
    first = cursor.execute(f"SELECT COLUMNS('^c[0-9]+$') FROM ({rows}) LIMIT {SAMPLE}").fetchall()
    sample = [[] if i in typed else [row[i] or "" for row in first] for i in every]

    def place(start: int, row: int) -> str:
        return f"{path}, row {start + row + 1}"

    sheet = Sheet(path, names, rows, sample, partial(place, 0), count < SMALL, typed=typed)
    if whole or count <= (step := PIECE // len(names)) or "file_row_number" in map(str.lower, spelt):
        yield sheet
        return
    numbered = f"SELECT *, {texts} FROM read_parquet({file}, hive_partitioning = false, file_row_number = true)"
    for start in range(0, count, step):
        rows = f"{numbered} {columns} WHERE file_row_number BETWEEN {start} AND {start + step - 1}"
        yield replace(sheet, rows=rows, place=partial(place, start))
