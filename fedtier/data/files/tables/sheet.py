"""A table as DuckDB sees it, before its cells are understood."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from pathlib import Path

SAMPLE = 200  # rows that are looked at first, to find the header and the quickest way to read each column
HEAD = 2_000  # lines of comments that may stand above them


@dataclass(frozen=True)
class Sheet:
    path: Path
    names: list[str]  # empty for a column that has none
    rows: str  # a query for the rows that are not empty, as the text columns c0, c1…
    sample: list[list[str]]  # for each column, its first cells
    place: Callable[[int], str]
    small: bool  # quicker to fetch as it is than to prepare
    mark: str = "."  # the decimal mark where nothing shows it; empty if it could be either
    typed: dict[int, tuple[str, str]] = field(default_factory=dict)  # stored as numbers: their SQL, and `Column.time`
    parsed: Callable[[Collection[int], str], str] | None = None  # `rows` with some columns as numbers, given the mark
    skipped: Collection[int] = ()  # the lines that are neither rows nor the header, once `rows` has been read

    def name(self, column: int) -> str:
        return self.names[column] or f"column {column + 1}"
