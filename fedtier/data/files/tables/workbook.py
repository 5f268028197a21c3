"""Excel workbooks: the first visible sheet that holds anything."""

import logging
import re
import zipfile
import zlib
from datetime import timedelta
from functools import reduce
from pathlib import Path

from python_calamine import CalamineError, CalamineWorkbook, SheetVisibleEnum

from fedtier.common.errors import InputError
from fedtier.data.files import limits
from fedtier.data.files.tables import spelling
from fedtier.data.files.tables.body import filled, reach
from fedtier.data.files.tables.delimited import rewritten
from fedtier.data.files.tables.layout import Layout
from fedtier.data.files.tables.sheet import SAMPLE, Sheet
from fedtier.data.table import Reading

log = logging.getLogger(__name__)

SMALL = 20_000  # rows
_LAST_CELL = re.compile(rb'<(?:\w+:)?dimension ref="[A-Z0-9]+:([A-Z]{1,3})([0-9]{1,9})"')


def _check_size(path: Path) -> None:
    with zipfile.ZipFile(path) as archive:
        if sum(member.file_size for member in archive.infolist()) > limits.WORKBOOK:
            raise InputError(f"{path}: unpacks to more than the limit of {limits.WORKBOOK:,} bytes. Save it as CSV.")
        for name in archive.namelist():
            with archive.open(name) as member:
                last = _LAST_CELL.search(member.read(4096))
            if (
                last
                and reduce(lambda n, letter: 26 * n + letter - 64, last[1], 0) * int(last[2]) > limits.WORKBOOK_CELLS
            ):
                raise InputError(
                    f"{path}: a sheet reaches to cell {(last[1] + last[2]).decode()}, past the limit of "
                    f"{limits.WORKBOOK_CELLS:,} cells. Delete the unused rows and columns, or save it as CSV."
                )


def _grid(path: Path) -> tuple[str, list[list[object]]]:
    try:
        _check_size(path)
        with CalamineWorkbook.from_path(path) as book:
            visible = [about.name for about in book.sheets_metadata if about.visible == SheetVisibleEnum.Visible]
            pages = (book.get_sheet_by_name(name, load_merged_cells=False) for name in visible)
            used = [page for page in pages if page.height]
            if len(used) > 1:
                others = ", ".join(repr(page.name) for page in used[1:])
                log.warning("%s: only the sheet %r is read, not %s", path, used[0].name, others)
            if not used:
                return "", []
            return used[0].name, [list(row) for row in used[0].to_python(skip_empty_area=False)]
    except (CalamineError, zipfile.BadZipFile, zlib.error, RuntimeError) as error:
        raise InputError(f"{path}: cannot be read ({error}). Save it again as xlsx, with no password.") from None


def _text(value: object, commas: bool) -> str:
    """`commas`: a number with three decimals could be taken for thousands, so it gets a fourth."""
    if isinstance(value, timedelta):
        value = value.total_seconds()
    if isinstance(value, float):
        return spelling.clear(value) if commas else repr(value).removesuffix(".0")
    return str(value).upper() if isinstance(value, bool) else str(value)


def sheet(path: Path, scratch: Path, reading: Reading) -> Sheet:
    title, grid = _grid(path)
    typed_in = (value.strip() for row in grid for value in row if isinstance(value, str))
    commas = reading.decimal == "," or bool(reading.notations) or "," in spelling.marks(typed_in)
    texts = ([_text(value, commas) for value in row] for row in grid)
    records = [(line, cells) for line, cells in enumerate(texts, 1) if filled(cells)]
    if not records:
        raise InputError(f"{path}: the file is empty. It needs a header and rows.")
    where = f"{path}, sheet {title!r}, row"
    layout = Layout(records[: (reading.header or 0) + SAMPLE], where, reading)
    below = list(layout.rows(records))
    names = layout.names + [""] * (max((reach(cells) for _, cells in below), default=0) - len(layout.names))
    lines = [line for line, _ in below]
    rows = rewritten((cells[: len(names)] for _, cells in below), len(names), scratch)
    sample = [[cells[i] for _, cells in below[:SAMPLE]] for i in range(len(names))]
    small = len(below) < SMALL
    return Sheet(path, names, rows, sample, lambda row: f"{where} {lines[row]}", small, skipped=layout.skipped)
