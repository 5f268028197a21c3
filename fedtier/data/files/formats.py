"""Which files hold data, and which reader takes each."""

import glob
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TypeVar

import duckdb

from fedtier.common.errors import InputError
from fedtier.data.files import delimited, sql
from fedtier.data.files.columns import read_sheet
from fedtier.data.files.sheet import Sheet
from fedtier.data.table import Reading, Table

T = TypeVar("T")

TEXT = (".csv", ".tsv", ".tab", ".txt")
TABLES = (*TEXT, ".parquet", ".pq", ".xlsx", ".xlsm", ".npz")


def find(source: str) -> list[Path]:
    path = Path(source)
    if path.is_file():
        return [path]
    found = (
        sorted(p for p in path.rglob("*") if p.suffix in TABLES)
        if path.is_dir()
        else sorted(map(Path, glob.glob(source, recursive=True)))
    )
    if not found:
        raise InputError(f"{source}: no such file.")
    return found


def with_sheet(path: Path, reading: Reading, work: Callable[[sql.Cursor, Sheet], T]) -> T:
    with TemporaryDirectory(prefix="fedtier-") as scratch, sql.cursor() as cursor:
        for sheet in delimited.sheets(path, Path(scratch), reading.growing):
            try:
                return work(cursor, sheet)
            except duckdb.InvalidInputException as error:
                reason = str(error).splitlines()[0]
    raise InputError(f"{path}: cannot be read ({reason}).")


def read(path: Path, reading: Reading) -> Table:
    return with_sheet(path, reading, lambda cursor, sheet: read_sheet(cursor, sheet, reading))
