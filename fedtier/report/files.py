"""A RUN's files, read while another process may be writing them."""

import fcntl
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

import msgspec

from fedtier.common.errors import InputError
from fedtier.common.text import printable

T = TypeVar("T")


class Ending(msgspec.Struct):
    """Part of summary.json."""

    rounds: int
    missing: list[str] = []


@contextmanager
def reading() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"cannot read {error.filename}: {error.strerror}. Ask its owner for access.") from None


def decode(file: Path, content: bytes, kind: type[T]) -> T:
    try:
        return msgspec.json.decode(content, type=kind)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise InputError(f"{file} is damaged: {printable(str(error))}. Restore it, or start the run again.") from None


def read(file: Path, kind: type[T]) -> T | None:
    """None if it is not there."""
    return decode(file, file.read_bytes(), kind) if file.exists() else None


def final_summary(run: Path, rounds: int) -> Ending | None:
    """None before the end. A run that is being extended to `rounds` still has the summary of its earlier end."""
    summary = read(run / "summary.json", Ending)
    return summary if summary and summary.rounds >= rounds else None


def whole_lines(file: Path, start: int = 0) -> Iterator[bytes]:
    """What follows the last newline is still being written."""
    if file.exists():
        with file.open("rb") as lines:
            lines.seek(start)
            for line in lines:
                if not line.endswith(b"\n"):
                    return
                yield line


def in_use(run: Path) -> bool:
    """Whoever trains in a RUN holds a lock on its run.json, which even a killed process gives up."""
    with (run / "run.json").open("rb") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False
