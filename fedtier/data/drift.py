"""Columns that fit the schema and are still probably wrong: other units, or a stuck sensor."""

from collections.abc import Iterator

import numpy as np

from fedtier.common.examples import Rows
from fedtier.common.schema import CLIP, Feature, Schema
from fedtier.data.levels import MISSING, UNSEEN, look_up
from fedtier.data.stacking import take
from fedtier.data.table import Column, Table, key

ENOUGH = 20  # rows, for "all" or "most" to mean something
MOST_ROWS = 2000  # looked at, evenly spaced


def oddities(table: Table, schema: Schema, rows: Rows | None = None) -> Iterator[tuple[str, str, str]]:
    """(column, what is odd about it, the values in question), for a table that fits."""
    rows = np.arange(table.rows) if rows is None else rows
    some = take(table, rows[:: max(1, len(rows) // MOST_ROWS)])
    for feature in schema.features:
        if found := _oddity(some.columns[key(feature.name)], feature):
            yield feature.name, *found


def _oddity(column: Column, feature: Feature) -> tuple[str, str] | None:
    if feature.kind == "category":
        codes = look_up(column, feature.categories)
        present, unseen = int((codes != MISSING).sum()), int((codes == UNSEEN).sum())
        return (
            ("has mostly categories that the public rows lack", f"{unseen} of {present}")
            if 2 * unseen > present
            else None
        )
    values = column.numbers[~np.isnan(column.numbers)]
    if len(column.numbers) >= ENOUGH and not len(values):
        return "is missing throughout", "no values"
    if feature.kind != "number" or not len(values) or feature.low == feature.high:
        return None
    span = f"{values.min():.4g} to {values.max():.4g}, public {feature.low:.4g} to {feature.high:.4g}"
    if len(values) >= ENOUGH and values.min() == values.max():
        return "is constant", span
    beyond = np.maximum(feature.low - values, values - feature.high) / feature.scale
    mostly = len(values) >= ENOUGH and ((beyond > 0).mean() > 0.9 or (beyond > 1).mean() > 0.5)
    if mostly or np.median(beyond) > 4 or (beyond > 10 * CLIP).any():
        return "is far outside the public range", span
    return None
