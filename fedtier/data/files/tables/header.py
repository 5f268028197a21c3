"""Which row of a sheet names its columns, and what they are called."""

from collections import Counter
from collections.abc import Sequence

from fedtier.common.errors import InputError
from fedtier.data.files import limits
from fedtier.data.files.tables.spelling import MISSING, is_value, unescaped
from fedtier.data.table import key

Record = tuple[int, list[str]]  # the line on which a row starts, and its cells


def filled(cells: Sequence[str]) -> int:
    return sum(1 for cell in cells if cell.strip())


def reach(cells: Sequence[str]) -> int:
    """The number of cells up to the last that holds something."""
    return next((i for i in range(len(cells), 0, -1) if cells[i - 1].strip()), 0)


def _is_word(cell: str) -> bool:
    return cell.strip().casefold() not in MISSING and not is_value(cell.strip())


def find_header(records: Sequence[Record]) -> int:
    """Its index among the first rows that are not empty. What stands above it is a title."""
    width = Counter(len(cells) for _, cells in records[::-1]).most_common(1)[0][0]
    used = len({i for _, cells in records[-20:] if len(cells) == width for i, c in enumerate(cells) if c.strip()})
    has_values = any(is_value(cell.strip()) for _, cells in records[-5:] for cell in cells)
    for i, (line, cells) in enumerate(records[:-1]):
        next_line, below = records[i + 1]
        if any(map(_is_word, cells)) and (2 * filled(cells) <= used or cells[0].startswith("# ")):
            continue
        stands_apart = len(cells) != len(below) or next_line > line + 1 or filled(cells) < filled(below)
        names_below = filled(below) >= used and all(_is_word(cell) for cell in below if cell.strip())
        if not (has_values and stands_apart and names_below):
            return i
    return 0


def is_data(cells: Sequence[str], below: Sequence[Record]) -> bool:
    """Whether a supposed header is just the first row: it has values, and no word where the others have values."""
    values = [cell.strip() for cell in cells if is_value(cell.strip())]
    if not values:
        return False
    new_words = False
    for i, cell in enumerate(cells):
        if _is_word(cell):
            column = [row[i].strip() for _, row in below if i < len(row)]
            if any(map(is_value, column)) and not any(map(_is_word, column)):
                return False
            new_words |= cell.strip() not in column
    in_order = values == sorted(set(values), key=lambda value: (len(value), value))  # such as 0, 1, 2 or wavelengths
    return not (new_words and in_order)


def column_names(cells: Sequence[str], place: str) -> list[str]:
    """Without padding. A column with no name keeps an empty one."""
    if len(cells) > limits.COLUMNS:
        raise InputError(f"{place}: {len(cells):,} columns are more than the limit of {limits.COLUMNS:,}. Keep fewer.")
    names = [unescaped(cell.strip()) for cell in cells]
    first: dict[str, int] = {}
    problems = [
        f"{place}: columns {first[key(name)]} and {i} are both called {name!r}. Rename one."
        for i, name in enumerate(names, 1)
        if name and first.setdefault(key(name), i) != i
    ]
    if problems:
        raise InputError(*problems)
    return names


def split_header(records: Sequence[Record], where: str) -> tuple[int, list[str]]:
    """The header's index and names. `where` is a place less its number, such as "ward.csv, line"."""
    at = find_header(records)
    line, cells = records[at]
    below = records[at + 1 :]
    if is_data(cells, below[:50]):
        raise InputError(f"{where} {line}: there are values where the header should be. Add a row of column names.")
    width = min(len(cells), max(reach(row) for _, row in records[at:]))
    return at, column_names(cells[:width], f"{where} {line}")
