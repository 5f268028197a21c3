import math

from fedtier.data.files import read
from fedtier.data.table import Reading


def cells(table):
    """Each column as a list of texts, numbers and None."""
    return {
        name: [
            column.texts[code] if code >= 0 else None if math.isnan(number) else number
            for number, code in zip(column.numbers.tolist(), column.codes, strict=True)
        ]
        for name, column in table.columns.items()
    }


def load(folder, content, name="ward.csv", **reading):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return read(folder / name, Reading(**reading))
