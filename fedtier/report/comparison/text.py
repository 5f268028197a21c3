"""A comparison for a terminal."""

from rich.cells import cell_len

from fedtier.common.text import printable
from fedtier.report.comparison.findings import findings
from fedtier.report.comparison.summaries import Comparison
from fedtier.report.comparison.tables import Table, entries_table, main_sites_table, spread_note


def comparison_text(comparison: Comparison) -> str:
    parts = [_aligned(entries_table(comparison)), "\n".join([spread_note(comparison), *comparison.notes])]
    if comparison.sites:
        parts.append(f"By site: {comparison.measure.heading}\n{_aligned(main_sites_table(comparison))}")
    parts.append("\n".join(finding.text for finding in findings(comparison)))
    return "\n\n".join(filter(None, parts))


def _aligned(table: Table) -> str:
    """Names to the left, figures to the right."""
    rows = [list(map(printable, row)) for row in (table.headings, *table.rows)]
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]

    def line(row: list[str]) -> str:
        gaps = [" " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True)]
        return "  ".join([row[0] + gaps[0], *(gap + cell for gap, cell in zip(gaps[1:], row[1:], strict=True))])

    return "\n".join(map(line, rows))
