"""How each column is written: what the settings say of it, and what the files prove."""

from collections.abc import Iterable

from msgspec.structs import replace

from fedtier.common.config.settings import Data
from fedtier.common.task.schema import Notation
from fedtier.data.table import key


def stated(settings: Data, earlier: Iterable[tuple[str, Notation]] = ()) -> dict[str, Notation]:
    """What the settings say of single columns, added to what an earlier run knew."""
    found = dict(earlier)
    for name, spellings in settings.missing_by_column.items():
        if name != "*" and spellings:
            old = found.get(key(name), Notation())
            found[key(name)] = replace(old, missing=tuple(dict.fromkeys([*old.missing, *map(str, spellings)])))
    return found
