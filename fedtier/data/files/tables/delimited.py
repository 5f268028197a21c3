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
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any

from fedtier.common.compression.zstd import zstd
from fedtier.common.errors import InputError
from fedtier.data.files import limits
from fedtier.data.files.tables import sql
from fedtier.data.files.tables.body import COMMENT, Record, body_of, needed, reach
from fedtier.data.files.tables.header import find_header, is_data, uncommented
from fedtier.data.files.tables.layout import Layout
from fedtier.data.files.tables.sheet import HEAD, SAMPLE, Sheet
from fedtier.data.files.tables.spelling import is_value
from fedtier.data.table import Reading

log = logging.getLogger(__name__)

SEPARATORS = "\t;|,"  # of two that fit equally, the first is less likely to be part of a cell
UNPACK: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".zst": zstd.open, ".bz2": bz2.open, ".xz": lzma.open}
SMALL = 2**20  # bytes
_UNDECODED = re.compile("[\0\udc80-\udcff]")
_BLANKS = " \t\r\n\u00a0"


def _open(path: Path, mode: str, **text: str) -> Any:
    return UNPACK.get(path.suffix.lower(), open)(path, mode, **text)


def _lines(path: Path, shown: Path) -> Iterator[str]:
    with _open(path, "rt", encoding="utf-8", errors="surrogateescape", newline="") as file:
        for number, line in enumerate(iter(partial(file.readline, limits.LINE + 1), ""), 1):
            if len(line) > limits.LINE:
                raise InputError(f"{shown}, line {number}: longer than the limit of {limits.LINE:,} bytes. Shorten it.")
            if _UNDECODED.search(line):
                zeros = " (it has zero bytes)" if "\0" in line else ""
                raise InputError(f"{shown}, line {number}: this is not UTF-8 text{zeros}. Save the file as CSV UTF-8.")
            yield line.removeprefix("\ufeff")  # files that were joined have one each


def _records(lines: Iterable[str], separator: str, shown: Path) -> Iterator[Record]:
    """The rows that are not empty."""
    ended, line = False, 1

    def watched() -> Iterator[str]:
        nonlocal ended
        for number, text in enumerate(lines, 1):
            if number == line and text[:1] in "#/" and COMMENT(text) and text.count('"') % 2:
                text = text.replace('"', "")  # or it would take in the rows below the comment
            yield text.strip(" \r\n") + "\n" if separator == " " else text
        ended = True

    reader = csv.reader(watched(), delimiter=separator, skipinitialspace=True)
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


def _separator(lines: list[str], shown: Path, reading: Reading) -> str:
    if stated := re.match(r'\s*"?sep=([ -~\t])', "".join(lines[:3]), re.IGNORECASE):
        return stated[1]

    def fit(separator: str) -> tuple[bool, float, int]:
        records: list[Record] = []
        with suppress(InputError):  # these lines may end inside a quote
            records.extend(_records(lines, separator, shown))
        if not records:
            return False, 0, 0
        body = body_of(records)
        (_, names), *below = records[find_header(records, body, reading) :]
        names = uncommented(names, body.width)
        if reach(names) < 2 or (below and body.width < 2):
            return False, 0, 0
        # Among numbers, a line without any is a note, and says nothing about the separator.
        below = [r for r in below if not COMMENT(r[1][0]) and (body.has_value(r[1]) or not body.values)] or below
        fitting = sum(reach(cells) <= len(names) and needed(names) <= len(cells) for _, cells in below)
        share = fitting / len(below) if below else 1
        if separator == " " and share < (0.8 if body.values else 1):
            return False, 0, 0
        return not is_data(names, below[:50]), share, len(below)

    for group in (SEPARATORS, "" if ".csv" in map(str.lower, shown.suffixes) else " "):
        fits = {separator: fit(separator) for separator in group if any(separator in line for line in lines)}
        if fits and any(fits[best := max(fits, key=fits.__getitem__)]):
            return best
    one_column_of_numbers = any("," in line and is_value(line.strip()) for line in lines) and "," not in lines[0]
    return ";" if one_column_of_numbers else ","


def _rows(path: Path, shown: Path, separator: str, layout: Layout) -> Iterator[Record]:
    width = len(layout.names)
    least = needed(layout.names) if layout.names[-1] else width
    for line, cells in layout.rows(_records(_lines(path, shown), separator, shown)):
        if len(cells) != width and (len(cells) < least or reach(cells) > width):
            raise InputError(
                f"{shown}, line {line}: {len(cells)} cells, but the header on line {layout.line} has {width}. "
                f"Complete or remove the line, and put quotes around cells with {separator!r}."
            )
        yield line, cells[:width] + [""] * (width - len(cells))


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


def _query(
    path: Path, width: int, separator: str, skip: int, suspect: str, numbers: Collection[int] = (), mark: str = "."
) -> str:
    """DuckDB refuses the file if a line is `suspect`, as it does for a line of another width."""
    columns = ", ".join(f"c{i}: '{'DOUBLE' if i in numbers else 'VARCHAR'}'" for i in range(width))
    # A first character above the space settles nearly every row, and costs far less than joining its cells.
    surely_filled = "c0 IS NOT NULL" if 0 in numbers else "c0 >= '!' AND c0 < '~'"
    joined = ", ".join(f"c{i}" for i in range(width))
    return (
        f"SELECT * FROM read_csv({sql.file(path)}, columns = {{{columns}}}, delim = {sql.literal(separator)}, "
        f"skip = {skip}, quote = '\"', escape = '\"', header = false, auto_detect = false, compression = 'none', "
        f"decimal_separator = '{mark}', "
        f"hive_partitioning = false, max_line_size = {limits.LINE}, buffer_size = {2 * limits.LINE}) "
        f"WHERE CASE WHEN {suspect} THEN error('a line may be no row') "
        f"WHEN {surely_filled} THEN true ELSE trim(concat({joined}), '{_BLANKS}') <> '' END"
    )


def rewritten(rows: Iterable[list[str]], width: int, scratch: Path) -> str:
    """A query for rows that DuckDB cannot take from where they are."""
    with (scratch / "regular").open("w", encoding="utf-8", newline="") as file:
        # DuckDB takes the first line end for the file's, even one inside a cell.
        csv.writer(file, quoting=csv.QUOTE_ALL).writerows(chain([["-"] * width], rows))
    return _query(Path(file.name), width, ",", 1, "false")


def sheets(path: Path, scratch: Path, reading: Reading) -> Iterator[Sheet]:
    """The file as it is; then, should DuckDB refuse that, a copy that has only the rows, with one kind of line end."""
    plain = snapshot(path, scratch, reading.growing)
    head = list(islice(_lines(plain, path), (reading.header or 0) + HEAD))
    # A long preamble is rare, and every line that is looked at costs time in a folder of small files.
    start = next((i for i, text in enumerate(head) if text.strip() and not text.startswith(("#", "*"))), 0)
    start = max(start, reading.header or 0)
    separator = _separator(head[: start + SAMPLE], path, reading)
    records = list(islice(_records(_lines(plain, path), separator, path), start + SAMPLE))
    if not records:
        raise InputError(f"{path}: the file is empty. It needs a header and rows.")
    layout = Layout(records, f"{path}, line", reading)
    width, above = len(layout.names), len(layout.skipped)

    def place(row: int) -> str:
        """Found only when asked for, as it means reading the file again."""
        with suppress(OSError, EOFError, InputError, StopIteration):
            return f"{path}, line {next(islice(_rows(path, path, separator, layout), row, None))[0]}"
        return f"{path}, row {row + 1} below the header"

    first = [cells for _, cells in islice(_rows(plain, path, separator, layout), SAMPLE)]
    sheet = partial(
        Sheet,
        path,
        layout.names,
        sample=[[cells[i] for cells in first] for i in range(width)],
        place=place,
        small=plain.stat().st_size < SMALL,
        mark="" if separator == ";" else ".",
        skipped=layout.skipped,
    )
    # DuckDB skips lines its own way around stray quotes and mixed line ends, and takes a quote after spaces for text.
    mixed = len({text[len(text.rstrip("\r\n")) :] for text in head} - {""}) > 1
    quoted = re.compile(f'(?<![^{re.escape(separator)}])"[^"]*"(?![^{re.escape(separator)}\r\n])')
    stray = any('"' in quoted.sub("", text) for text in head[: layout.end]) or '  "' in "".join(head)
    if separator != " " and not (mixed or stray or len(layout.skipped) > above):

        def rows(numbers: Collection[int] = (), mark: str = ".") -> str:
            return _query(plain, width, separator, layout.end, layout.suspect(numbers), numbers, mark)

        yield sheet(rows(), parsed=rows)
    yield sheet(rewritten((cells for _, cells in _rows(plain, path, separator, layout)), width, scratch))
