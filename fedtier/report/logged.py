"""The warnings that are logged while a run is prepared and trained, kept for its page."""

import logging
import numbers
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import PurePath

from fedtier.common.text import printable

MOST, LONGEST = 100, 1000  # warnings, and characters of one
# A page shows how its files and connections are now, which an earlier warning would contradict.
_PASSING = ("fedtier.link.grpc", "fedtier.link.membership", "fedtier.report")
_READERS = ("fedtier.data", "fedtier.client", "fedtier.common.task")  # whose warnings may quote cells
_FIELD = re.compile(r"(columns? )?%[.\d]*[a-z]")
_FOLDERS = re.compile(r"(?<!\S)/\S*/")  # of an absolute path, which is nothing to pass around
_VALUE = re.compile(  # a quotation, which may be cut short, or a number that is no place in a file
    r"""(?<!\w)(['"])(?:\\.|(?!\1).)*\1?|(?<![\w/.-])(?<!line )(?<!row )[-+]?\.?\d(?:[\w.,+-]*\w)?"""
)


class _Keeper(logging.Handler):
    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.lists: list[list[str]] = []  # one for each `keeping_warnings` that is open
        self.people: re.Pattern[str] | None = None  # the names that a warning has given as `_people`

    def emit(self, record: logging.LogRecord) -> None:
        if logging.getLogger("fedtier").handlers == [self] and not logging.getLogger().handlers and logging.lastResort:
            logging.lastResort.handle(record)  # as Python would, were this handler not there
        if record.levelno == logging.WARNING and not record.name.startswith(_PASSING):
            if names := sorted(getattr(record, "_people", ()), key=len, reverse=True):
                self.people = re.compile(rf"(?<!\w)({'|'.join(map(re.escape, names))})(?!\w)")
                for kept in self.lists:
                    kept[:] = [self.people.sub("…", text) for text in kept]
            text = _FOLDERS.sub("", without_cells(record))
            text = printable((self.people.sub("…", text) if self.people else text)[:LONGEST])
            for kept in self.lists[-1:]:
                kept += [text] * (text not in kept and len(kept) < MOST)


_keeper = _Keeper()


@contextmanager
def keeping_warnings() -> Iterator[None]:
    """Keep the warnings that are logged meanwhile. A nested block starts from a copy of the outer one's."""
    logger, kept = logging.getLogger("fedtier"), kept_warnings()
    _keeper.lists.append(kept)
    logger.addHandler(_keeper)
    try:
        yield
    finally:
        _keeper.lists = [other for other in _keeper.lists if other is not kept]
        if not _keeper.lists:
            logger.removeHandler(_keeper)
            _keeper.people = None


def kept_warnings() -> list[str]:
    """The warnings of the innermost `keeping_warnings`, oldest first and each once."""
    return [text for kept in _keeper.lists[-1:] for text in kept]


def without_cells(record: logging.LogRecord) -> str:
    """A page is passed around, so it holds no values from rows. Counts and the names of files and columns stay."""
    if not record.name.startswith(_READERS) or not record.args or not isinstance(record.args, tuple):
        return record.getMessage()
    values = iter(record.args)

    def filled(field: re.Match[str]) -> str:
        value = next(values, "")
        text = field[0] % (value.name if isinstance(value, PurePath) else value,)
        return text if field[1] or isinstance(value, numbers.Integral | PurePath) else _VALUE.sub("…", text)

    return "%".join(_FIELD.sub(filled, part) for part in str(record.msg).split("%%"))
