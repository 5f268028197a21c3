"""A RUN's files, read while another process may be writing them."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import takewhile
from pathlib import Path
from typing import Any, Generic, TypeVar

import filelock
import msgspec

from fedtier.common.errors import InputError
from fedtier.common.privacy.guarantee import Guarantee
from fedtier.common.storage.details import Metrics
from fedtier.common.storage.names import SUMMARY_FILE
from fedtier.common.text import printable

HISTORY_FILE = "history.jsonl"
LOCK_FILE = ".lock"
T = TypeVar("T")


class _Counted(msgspec.Struct):
    rows: int


class _ByDevice(_Counted):
    """What a summary's `device_metrics` has beside the metrics."""

    sites: dict[str, _Counted]
    devices: dict[str, _Counted]
    capped: list[str]
    unscored: dict[str, str]


class Ending(msgspec.Struct):
    """Part of summary.json."""

    rounds: int
    seconds: float = 0.0
    missing: list[str] = []
    metrics: Metrics = {}
    device_metrics: dict[str, Any] = {}
    personal_metrics: dict[str, Any] = {}
    attackers: list[str] = []
    threshold: float | None = None
    device_thresholds: dict[str, float | None] = {}
    withheld: str = ""
    privacy: Guarantee | None = None

    def __post_init__(self) -> None:
        for found in filter(None, (self.device_metrics, self.personal_metrics)):
            msgspec.convert(found, _ByDevice)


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
        raise InputError(
            f"{file} is damaged: {printable(str(error))}. Restore it, or repeat the command that made the run."
        ) from None


def read(file: Path, kind: type[T]) -> T | None:
    """The file's JSON as `kind`, or None if there is no such file."""
    return decode(file, file.read_bytes(), kind) if file.exists() else None


def final_summary(run: Path, rounds: int) -> Ending | None:
    """None before the end. A run that is being extended to `rounds` still has the summary of its earlier end."""
    summary = read(run / SUMMARY_FILE, Ending)
    return summary if summary and summary.rounds >= rounds else None


class Numbered(msgspec.Struct):
    """What every line of the history has."""

    round: int


class Scored(Numbered, kw_only=True):
    """How the model did in a round. The histories of release 0.1 have only `metrics`."""

    metrics: Metrics
    train_loss: float | None = None
    client_metrics: dict[str, float | None] = {}


def last_scored(run: Path) -> Scored | None:
    """The history's last whole line, without reading the others. None if there is none, or if it is damaged."""
    with suppress(OSError, InputError), (run / HISTORY_FILE).open("rb") as file:
        end, size = file.seek(0, os.SEEK_END), 1 << 12
        while True:
            start = file.seek(max(0, end - size))
            lines = file.read(end - start).split(b"\n")[bool(start) : -1]
            if lines or not start:
                return decode(run / HISTORY_FILE, lines[-1], Scored) if lines else None
            size *= 8
    return None


Line = TypeVar("Line", bound=Numbered)


class HistoryLines(Generic[Line]):
    """Reads each line of a history once. A damaged line costs only its own round."""

    def __init__(self, run: Path, kind: type[Line]) -> None:
        self.file, self._kind, self._position = run / HISTORY_FILE, kind, 0
        self._rounds: list[int] = []
        self._unreadable = 0

    def new(self) -> Iterator[Line]:
        """The lines that were added since the last call. What follows the last newline is still being written."""
        if not self.file.exists():
            return
        with self.file.open("rb") as lines:
            lines.seek(self._position)
            for content in takewhile(lambda line: line.endswith(b"\n"), lines):
                self._position += len(content)
                try:
                    line = decode(self.file, content, self._kind)
                except InputError:
                    self._unreadable += 1
                else:
                    self._rounds.append(line.round)
                    yield line
        if self._unreadable and not self._rounds:
            self._position = self._unreadable = 0
            raise InputError(f"{self.file} is damaged: none of its lines can be read. Restore it, or delete it.")

    def damage(self, ended: Ending | None) -> list[str]:
        """A warning, unless the lines read so far are those of every round from the first."""
        done = max(len(self._rounds), ended.rounds if ended else 0)
        if not self._unreadable and self._rounds == list(range(1, done + 1)):
            return []
        return [f"{self.file} is damaged: some rounds are lost or cannot be read. Restore it to see them all."]


@contextmanager
def marked_in_use(run: Path) -> Iterator[None]:
    """Whoever trains in a RUN holds this lock, which even a killed process gives up.

    Where the system or the disk has no locks, a byte in the file stands in, which a killed process leaves behind.
    """
    with (run / LOCK_FILE).open("wb", buffering=0) as file:
        try:
            filelock.lock_descriptor(file.fileno())
        except OSError:
            file.write(b"1")
        try:
            yield
        finally:
            file.truncate(0)


def in_use(run: Path) -> bool:
    """Whether a process is training in the RUN. Asking needs no right to write there."""
    with suppress(FileNotFoundError), (run / LOCK_FILE).open("rb") as file:
        try:
            return not filelock.lock_descriptor(file.fileno(), blocking=False)
        except OSError:
            return bool(file.read(1))
    return False
