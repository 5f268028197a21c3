"""Messages from the data readers may quote private cells, so those parts are left out of the JSON log."""

import logging
import numbers
import re
import traceback
from pathlib import PurePath

from fedtier.common.errors import UnfitError

_READERS = ("fedtier.data.", "fedtier.client.rows", "fedtier.common.task.examples")


def redacted_error(error: BaseException) -> str:
    modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__))
    if not isinstance(error, UnfitError) and any(module.startswith(_READERS) for module in modules):
        return "the data cannot be used"
    return str(error)


def redacted_message(record: logging.LogRecord) -> str:
    """A warning about data keeps its own words, its paths and its counts."""
    if not record.args or not isinstance(record.args, tuple):
        return record.getMessage()
    of_rows = record.name.startswith(_READERS) and record.levelno >= logging.WARNING

    def shown(value: object) -> object:
        if isinstance(value, BaseException):
            return redacted_error(value)
        return "..." if of_rows and not isinstance(value, PurePath | numbers.Integral) else value

    words = re.sub(r"%[.\d]*[defgr]", "%s", record.msg) if of_rows else record.msg  # any argument may be "..."
    return str(words) % tuple(map(shown, record.args))
