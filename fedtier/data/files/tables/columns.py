"""From a sheet to a Table: how each column spells its numbers and dates, and what its cells therefore mean."""

import math
import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import compress, repeat
from typing import Any

import duckdb
import numpy as np

from fedtier.common.errors import InputError
from fedtier.data.files import limits
from fedtier.data.files.tables import spelling, sql
from fedtier.data.files.tables.cells import Cells, Request, coded, fetch
from fedtier.data.files.tables.margins import total_row, units_row
from fedtier.data.files.tables.sheet import Sheet
from fedtier.data.table import Column, Reading, Table, key

Place = Callable[[int], str]


@dataclass(frozen=True)
class Evidence:
    """What some of a column's texts show."""

    numbers: list[str]
    moments: dict[str, re.Match[str]]
    time: str  # "date" or "clock" if most of them are
    marks: set[str]
    orders: set[str]


@dataclass(frozen=True)
class Style:
    """How a column is read. An empty mark or order could be either."""

    time: str
    mark: str
    order: str


def _absent(reading: Reading) -> frozenset[str]:
    return spelling.MISSING | {text.strip().casefold() for text in reading.missing}


def _evidence(words: Iterable[str], reading: Reading) -> Evidence:
    absent = _absent(reading)
    texts = [text for text in dict.fromkeys(map(str.strip, words)) if text.casefold() not in absent]
    numbers = [text for text in filter(spelling.MAY_BE_NUMBER, texts) if not math.isnan(spelling.number(text))]
    moments = {text: parts for text in filter(spelling.MAY_BE_MOMENT, texts) if (parts := spelling.moment(text))}
    times = [spelling.time_of(parts) for parts in moments.values()]
    time = next((time for time in ("date", "clock") if 2 * times.count(time) > len(texts)), "")
    orders = set(map(spelling.proven_order, moments.values())) - {""}
    return Evidence(numbers, moments, time, spelling.marks(numbers), orders)


def _settled(own: set[str], setting: str | None, neighbours: set[str], usual: str) -> str:
    """A column's own cells count most, then the setting, then the file's other columns."""
    if len(own) == 1:
        return min(own)
    return setting or (min(neighbours) if len(neighbours) == 1 else "" if neighbours else usual)


def _styles(columns: Sequence[Evidence], reading: Reading, usual_mark: str) -> list[Style]:
    marks = {mark for column in columns for mark in column.marks}
    orders = {order for column in columns if column.time for order in column.orders}
    styles = []
    for column in columns:
        usual = "" if any("," in text for text in column.numbers) else usual_mark
        mark = _settled(column.marks, reading.decimal, marks, usual)
        styles.append(Style(column.time, mark, _settled(column.orders, reading.dates, orders, "")))
    return styles


def _quick_number(cell: str, seen: Evidence, style: Style) -> str | None:
    """SQL for the cells that are spelt like the first ones. It agrees with `spelling`, or else gives NULL."""
    if style.time:
        moments = [parts for parts in seen.moments.values() if spelling.time_of(parts) == style.time]
        layouts = dict.fromkeys(filter(None, (spelling.layout(parts, style.order) for parts in moments)))
        if not layouts:
            return None
        parsed = ", ".join(f"epoch_us(try_strptime({cell}, {sql.literal(layout)}))" for layout in list(layouts)[:4])
        value = f"coalesce({parsed}) / 1e6"
        if style.time == "clock":
            return f"(coalesce({parsed}) + 2208988800000000) / 1e6"  # a time alone falls on 1 January 1900
        return f"nullif(greatest({value}, -3e10), -3e10)"  # %Y would take 24 for the year 24
    number = f"TRY_CAST({cell} AS DOUBLE)"
    if style.mark == ",":
        number = f"TRY_CAST(replace({cell}, ',', '.') AS DOUBLE)"
    refused = "_" if style.mark == "." else "_."  # DuckDB would take the name 1_2 for 12
    cases = f"WHEN NOT ({' OR '.join(f'contains({cell}, {sql.literal(sign)})' for sign in refused)}) THEN {number}"
    if style.mark and any(map(re.compile(spelling.GROUPED[style.mark]).fullmatch, seen.numbers)):
        digits = f"translate({cell}, {sql.literal(style.mark + '.,'.replace(style.mark, '') + spelling.GAPS)}, '.')"
        grouped = f"regexp_full_match({cell}, {sql.literal(spelling.GROUPED[style.mark])})"
        cases = f"WHEN {grouped} THEN TRY_CAST({digits} AS DOUBLE) {cases}"
    return f"CASE {cases} END"


def _sample(cursor: sql.Cursor, sheet: Sheet, column: int, reading: Reading) -> list[str]:
    """A column's first cells and, if they are dates such as 01/02/2024, a later one that shows the order."""
    cells = sheet.sample[column]
    dates = [parts for cell in cells if not sheet.small and (parts := spelling.moment(cell.strip()))]
    if not any("first" in parts.re.groupindex for parts in dates) or any(map(spelling.proven_order, dates)):
        return cells
    above_twelve = r"^\s*(\d\d?[-/])?(1[3-9]|2\d|3[01])[-/]"
    found = f"SELECT c{column} FROM ({sheet.rows}) WHERE regexp_matches(c{column}, '{above_twelve}') LIMIT 1"
    return cells + [cell for (cell,) in cursor.execute(found).fetchall()]


def _doubt(name: str, cells: Cells, seen: Evidence, style: Style, place: Place) -> str:
    if style.time:
        unclear = {text for text, parts in seen.moments.items() if not style.order and spelling.either_order(parts)}
        remedy = 'could have the day or the month first. Set data.dates to "dmy" or "mdy".'
    else:
        unclear = set() if style.mark else set(filter(spelling.either_mark, seen.numbers))
        remedy = 'could have a decimal mark or a thousands separator. Set data.decimal to "." or ",".'
    if not unclear:
        return ""
    row = int(np.array([*(word.strip() in unclear for word in cells.words), False])[cells.codes].argmax())
    return f"{place(row)}, column {name!r}: {cells.words[cells.codes[row]].strip()!r} {remedy}"


def _column(name: str, cells: Cells, seen: Evidence, style: Style, reading: Reading, place: Place) -> Column:
    numbers, codes, texts = cells.numbers, cells.codes, []
    reading = reading.of(name)
    if cells.words:
        if max(map(len, cells.words)) > limits.CELL:
            row = int(np.argmax(codes == np.argmax([len(word) for word in cells.words])))
            raise InputError(
                f"{place(row)}, column {name!r}: longer than the limit of {limits.CELL:,} characters. Shorten it."
            )
        if style.time:
            moments = ((text, parts) for text, parts in seen.moments.items() if spelling.time_of(parts) == style.time)
            values = {text: spelling.seconds(parts, style.order or "dmy") for text, parts in moments}
        else:
            values = {text: spelling.number(text, style.mark or ".") for text in seen.numbers}
        words = list(map(str.strip, cells.words))
        # One entry for each word, and a last one for the code −1.
        worth = np.fromiter(map(values.get, [*words, ""], repeat(math.nan)), np.float64)
        missing = np.append(np.fromiter(map(_absent(reading).__contains__, map(str.casefold, words)), bool), False)
        if values:
            numbers = np.where(np.isnan(numbers), worth[codes], numbers)
        if not style.time:
            missing |= np.isin(worth, _absent_numbers(reading))
        if missing.any():
            numbers[missing[codes]] = np.nan
        kept = np.append((~missing & (np.isnan(worth) | (key(name) in reading.spelt)))[:-1], False)
        texts = list(map(spelling.unescaped, compress(words, kept.tolist())))
        recoded = np.full(len(kept), -1, np.int32)
        recoded[kept] = np.arange(len(texts))
        if texts != list(compress(cells.words, kept.tolist())):  # two spellings may have become one
            recoded[kept], texts = coded(np.array(texts, object))
        codes = recoded[codes]
    if reading.missing and not style.time:
        numbers[np.isin(numbers, _absent_numbers(reading))] = np.nan
    time: Any = style.time
    return Column(name, numbers, codes, texts, time, _doubt(name, cells, seen, style, place))


def _absent_numbers(reading: Reading) -> list[float]:
    return [spelling.number(text.strip(), reading.decimal or ".") for text in reading.missing]


def understood(name: str, cells: Cells, reading: Reading, place: Place, time: str = "") -> Column:
    """A column that comes with no sheet around it, such as an array or the names of folders."""
    seen = _evidence(cells.words, reading.of(name))
    (style,) = _styles([seen], reading, ".")
    return _column(name, cells, seen, Style(time or style.time, style.mark, style.order), reading, place)


def _fetch_quickly(
    cursor: sql.Cursor, sheet: Sheet, requests: Sequence[Request], styles: Sequence[Style]
) -> tuple[int, list[Cells]]:
    """Columns that start as plain numbers are parsed while scanning. That saves a third, but bears no stray text."""
    mark = next((style.mark for style in styles if style.mark), "")
    if sheet.parsed and not sheet.small and mark:
        is_plain = re.compile(spelling.PLAIN[mark]).fullmatch
        plain = {
            request.column: (f"c{request.column}", "")
            for request in requests
            if not request.spelt
            and styles[request.column].mark == mark
            and (cells := set(filter(None, sheet.sample[request.column])))
            and all(map(is_plain, cells))
        }
        direct = [Request(r.column, plain[r.column][0]) if r.column in plain else r for r in requests]
        with suppress(duckdb.ConversionException):
            return fetch(cursor, replace(sheet, rows=sheet.parsed(plain, mark), typed=plain), direct)
    return fetch(cursor, sheet, requests)


def read_sheet(cursor: sql.Cursor, sheet: Sheet, reading: Reading) -> Table:
    every = range(len(sheet.names))
    wanted = [i for i in every if key(sheet.name(i)) not in reading.skipped]
    samples = [_sample(cursor, sheet, i, reading) if i in wanted else sheet.sample[i] for i in every]
    first = [_evidence(samples[i], reading.of(sheet.name(i))) for i in every]
    guessed = _styles(first, reading, sheet.mark)
    requests = []
    for i in wanted:
        number = sheet.typed[i][0] if i in sheet.typed else _quick_number(f"c{i}", first[i], guessed[i])
        if i not in sheet.typed and not first[i].time and not first[i].numbers and _has_words(samples[i], reading):
            number = None
        name = key(sheet.name(i))
        spelt = name in reading.spelt
        requests.append(Request(i, number, spelt, label=spelt and name == key(reading.label or "")))
    rows, fetched = _fetch_quickly(cursor, sheet, requests, guessed)

    seen = list(first)
    for i, cells in zip(wanted, fetched, strict=True):
        if cells.words:
            seen[i] = _evidence([*samples[i], *cells.words], reading.of(sheet.name(i)))
    styles = _styles(seen, reading, sheet.mark)
    columns = {}
    for i, cells in zip(wanted, fetched, strict=True):
        # What has been read one way already settles the rest.
        time = guessed[i].time or (styles[i].time if styles[i].time and np.isnan(cells.numbers).all() else "")
        time = sheet.typed[i][1] if i in sheet.typed else time
        style = Style(time, guessed[i].mark or styles[i].mark, guessed[i].order or styles[i].order)
        if i in sheet.typed:
            style = Style(time, ".", "")
        column = _column(sheet.name(i), cells, seen[i], style, reading, sheet.place)
        if sheet.names[i] or column.texts or not np.isnan(column.numbers).all():
            columns[key(column.name)] = column
    table = Table(sheet.path, rows, columns, sheet.place, skipped=reading.skipped & {key(sheet.name(i)) for i in every})
    if problems := [*units_row(table), *total_row(table)]:
        raise InputError(*problems)
    return table


def _has_words(cells: Iterable[str], reading: Reading) -> bool:
    return not {cell.strip().casefold() for cell in cells} <= _absent(reading)
