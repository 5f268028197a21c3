"""CSV and its relatives. DuckDB reads the rows; the `csv` module finds the header and the line of a fault."""

import bz2
import csv
import gzip
import logging
import lzma
import re
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from fedtier.common.compression.zstd import zstd
from fedtier.common.errors import InputError
from fedtier.data.files import limits
from fedtier.data.files.tables import sql
from fedtier.data.files.tables.header import Record, find_header, is_data, reach, split_header
from fedtier.data.files.tables.sheet import SAMPLE, Sheet
from fedtier.data.files.tables.spelling import is_value

log = logging.getLogger(__name__)

SEPARATORS = "\t;|,"  # of two that fit equally, the first is less likely to be part of a cell
UNPACK: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".zst": zstd.open, ".bz2": bz2.open, ".xz": lzma.open}
SMALL = 2**20  # bytes
_UNDECODED = re.compile("[\0\udc80-\udcff]")
_BLANKS = " \t\r\n\u00a0"


def _open(path: Path, mode: str, **text: str) -> Any:
    return UNPACK.get(path.suffix.lower(), open)(path, mode, **text)


def _lines(path: Path, shown: Path) -> Iterator[str]:
    with _open(path, "rt", encoding="utf-8-sig", errors="surrogateescape", newline="") as file:
        for number, line in enumerate(iter(partial(file.readline, limits.LINE + 1), ""), 1):
            if len(line) > limits.LINE:
                raise InputError(f"{shown}, line {number}: longer than the limit of {limits.LINE:,} bytes. Shorten it.")
            if _UNDECODED.search(line):
                zeros = " (it has zero bytes)" if "\0" in line else ""
                raise InputError(f"{shown}, line {number}: this is not UTF-8 text{zeros}. Save the file as CSV UTF-8.")
            yield line


def _records(lines: Iterable[str], separator: str, shown: Path) -> Iterator[Record]:
    """The rows that are not empty."""
    ended = False

    def watched() -> Iterator[str]:
        nonlocal ended
        yield from (line.strip(" \r\n") + "\n" for line in lines) if separator == " " else lines
        ended = True

    reader = csv.reader(watched(), delimiter=separator, skipinitialspace=True)
    line = 1
    try:
        for cells in reader:
            if ended:
                raise InputError(f'{shown}, line {line}: a quote (") is opened and never closed. Close or remove it.')
            if "".join(cells).strip(_BLANKS) and not (line == 1 and cells[0].lower().startswith("sep=")):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error:
        raise InputError(
            f"{shown}, line {line}: a cell is longer than the limit of {limits.CELL:,} characters. "
            'Shorten it, or close its quote (").'
        ) from None


def _separator(path: Path, shown: Path) -> str:
    lines = list(islice(filter(str.strip, _lines(path, shown)), 40))
    if lines and (stated := re.match(r'"?sep=([ -~\t])', lines[0], re.IGNORECASE)):
        return stated[1]

    def fit(separator: str) -> tuple[bool, float, int]:
        records: list[Record] = []
        with suppress(InputError):  # these lines may end inside a quote
            records.extend(_records(lines, separator, shown))
        if not records:
            return False, 0, 0
        (_, names), *below = records[find_header(records) :]
        if reach(names) < 2:
            return False, 0, 0
        fitting = sum(reach(cells) <= len(names) and reach(names) <= len(cells) for _, cells in below)
        share = fitting / len(below) if below else 1
        return (not is_data(names, below), share, len(below)) if separator != " " or share == 1 else (False, 0, 0)

    for group in (SEPARATORS, "" if ".csv" in map(str.lower, shown.suffixes) else " "):
        fits = {separator: fit(separator) for separator in group if any(separator in line for line in lines)}
        if fits and any(fits[best := max(fits, key=fits.__getitem__)]):
            return best
    one_column_of_numbers = any("," in line and is_value(line.strip()) for line in lines) and "," not in lines[0]
    return ";" if one_column_of_numbers else ","


@dataclass(frozen=True)
class Layout:
    shown: Path
    separator: str
    line: int  # of the header
    width: int

    def rows(self, path: Path) -> Iterator[Record]:
        for line, cells in _records(_lines(path, self.shown), self.separator, self.shown):
            if line <= self.line:
                continue
            if len(cells) != self.width and (len(cells) < self.width or reach(cells) > self.width):
                raise InputError(
                    f"{self.shown}, line {line}: {len(cells)} cells, but the header on line {self.line} has "
                    f"{self.width}. Complete or remove the line, and put quotes around cells with {self.separator!r}."
                )
            yield line, cells[: self.width]

    def place(self, row: int) -> str:
        """Found only when asked for, as it means reading the file again."""
        with suppress(OSError, EOFError, InputError, StopIteration):
            return f"{self.shown}, line {next(islice(self.rows(self.shown), row, None))[0]}"
        return f"{self.shown}, row {row + 1} below the header"


def snapshot(path: Path, scratch: Path, growing: bool) -> Path:
    """The file as plain text. If it is `growing`, a copy of its whole lines, to which nothing will be added."""
    packed = path.suffix.lower() in UNPACK
    if not (packed or growing):
        return path
    room = limits.UNPACKED + 1 if packed else path.stat().st_size
    whole = 0
    with _open(path, "rb") as source, (scratch / "plain").open("wb") as copy:
        try:
            while block := source.read1(min(2**20, room - copy.tell())):
                if end := max(block.rfind(b"\n"), block.rfind(b"\r")) + 1:
                    whole = copy.tell() + end
                copy.write(block)
                if copy.tell() - whole > limits.LINE:  # `_lines` will say where
                    return Path(copy.name)
        except (EOFError, zlib.error, lzma.LZMAError, zstd.ZstdError) as error:
            if not (growing and isinstance(error, EOFError)):
                raise InputError(f"{path}: cannot be unpacked ({error}). Compress or copy it again.") from None
        if packed and copy.tell() == room:
            raise InputError(f"{path}: unpacks to more than the limit of {limits.UNPACKED:,} bytes. Split it.")
        if growing and whole < copy.tell():
            log.warning("%s: the last line has no line end, so it may be unfinished and is left out", path)
            copy.truncate(whole)
    return Path(copy.name)


def query(path: Path, width: int, separator: str, skip: int, numbers: Collection[int] = (), mark: str = ".") -> str:
    columns = ", ".join(f"c{i}: '{'DOUBLE' if i in numbers else 'VARCHAR'}'" for i in range(width))
    # A first character above the space settles nearly every row, and costs far less than joining its cells.
    surely_filled = "c0 IS NOT NULL" if 0 in numbers else "c0 >= '!' AND c0 < '~'"
    joined = ", ".join(f"c{i}" for i in range(width))
    return (
        f"SELECT * FROM read_csv({sql.file(path)}, columns = {{{columns}}}, delim = {sql.literal(separator)}, "
        f"skip = {skip}, quote = '\"', escape = '\"', header = false, auto_detect = false, compression = 'none', "
        f"decimal_separator = '{mark}', "
        f"hive_partitioning = false, max_line_size = {limits.LINE}, buffer_size = {2 * limits.LINE}) "
        f"WHERE CASE WHEN {surely_filled} THEN true ELSE trim(concat({joined}), '{_BLANKS}') <> '' END"
    )


def rewritten(rows: Iterable[list[str]], width: int, scratch: Path) -> str:
    """A query for rows that DuckDB cannot take from where they are."""
    with (scratch / "regular").open("w", encoding="utf-8", newline="") as file:
        csv.writer(file, quoting=csv.QUOTE_ALL).writerows(rows)
    return query(Path(file.name), width, ",", 0)


def sheets(path: Path, scratch: Path, growing: bool) -> Iterator[Sheet]:
    """The file as it is; then, should DuckDB refuse that, a copy without mixed line ends and lines of blanks."""
    plain = snapshot(path, scratch, growing)
    separator = _separator(plain, path)
    records = list(islice(_records(_lines(plain, path), separator, path), SAMPLE))
    if not records:
        raise InputError(f"{path}: the file is empty. It needs a header and rows.")
    at, names = split_header(records, f"{path}, line")
    line, header = records[at]
    layout = Layout(path, separator, line, len(names))
    first = [cells for _, cells in islice(layout.rows(plain), SAMPLE)]
    sheet = partial(
        Sheet,
        path,
        names,
        sample=[[cells[i] for cells in first] for i in range(len(names))],
        place=layout.place,
        small=plain.stat().st_size < SMALL,
        mark="" if separator == ";" else ".",
    )
    head = list(islice(_lines(plain, path), line + SAMPLE))
    # DuckDB skips lines in its own way around quotes and mixed line ends, and takes a quote after spaces for text.
    mixed = len({text[len(text.rstrip("\r\n")) :] for text in head} - {""}) > 1
    unusual = mixed or '"' in "".join(head[: line - 1]) or '  "' in "".join(head)
    if separator != " " and not unusual and not re.search("[\r\n]", "".join(header)):
        rows = partial(query, plain, len(names), separator, line)
        yield sheet(rows(), parsed=rows)
    yield sheet(rewritten((cells for _, cells in layout.rows(plain)), len(names), scratch))
