"""The log on standard error: sentences for people, or one JSON object a line for machines."""

import io
import json
import logging
import os
import re
import sys
import threading
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, TextIO

from fedtier.cli.redaction import redacted_error, redacted_message
from fedtier.report.logged import keeping_warnings

log = logging.getLogger(__name__)
ROWS_FILE = "rows.log"
_USUAL = {*vars(logging.makeLogRecord({})), "message", "asctime"}  # any other attribute came as `extra`
_LEVELS = {r"[EF]\d{4} |Error: ": logging.ERROR, r"W\d{4} ": logging.WARNING}  # as gRPC and Click begin their lines
_END = "\0"  # Ray's processes inherit the pipe, so it may never close

_until_exit = ExitStack()


class _Text(logging.Handler):
    """Looks up standard error for each line, since the progress bar replaces that stream while it is shown."""

    def emit(self, record: logging.LogRecord) -> None:
        level = min(record.levelno, logging.ERROR)
        prefix = f"{logging.getLevelName(level).lower()}: " if level >= logging.WARNING else ""
        print(prefix + self.format(record), file=sys.stderr)


class _Json(logging.Handler):
    """These lines are made to be sent elsewhere, so they quote no rows."""

    def __init__(self, stream: TextIO, role: str) -> None:
        super().__init__()
        self._stream, self.role = stream, role
        self.node = None if role in ("edge", "client") else role  # None until its certificate is read
        self.rows_file: Path | None = None

    def emit(self, record: logging.LogRecord) -> None:
        try:
            print(json.dumps(self._line(record), default=str), file=self._stream, flush=True)
        except Exception:  # such as a closed pipe; logging would report it on standard error, which leads back here
            return

    def _line(self, record: logging.LogRecord) -> dict[str, Any]:
        line: dict[str, Any] = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "node": self.node,
            "role": self.role,
            "logger": record.name,
            "message": redacted_message(record),
        }
        if line["message"] != record.getMessage():
            line["withheld"] = self._keep(f"{line['time']} {record.getMessage()}\n")
        if record.exc_info and (error := record.exc_info[1]):
            line["traceback"] = f"{''.join(traceback.format_tb(error.__traceback__))}{type(error).__name__}: "
            line["traceback"] += redacted_error(error)
        extra = {key: value for key, value in vars(record).items() if key not in _USUAL and not key.startswith("_")}
        return line | {key: value for key, value in extra.items() if key not in line}

    def _keep(self, text: str) -> str:
        """Append the whole message to the node's own file, if it has one. Returns where it can be read."""
        if self.rows_file:
            with suppress(OSError), self.rows_file.open("a", encoding="utf-8", errors="backslashreplace") as file:
                file.write(text)
                return f"it may quote rows, and is whole in {self.rows_file}"
        return "it may quote rows, and is whole with --log-format text"


@contextmanager
def command_log() -> Iterator[None]:
    """Set up a command's log. It is text until `use_json` is called."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # on Windows, `init > CONFIG` would be written in a legacy code page
        sys.stdout.reconfigure(encoding="utf-8", errors=sys.stdout.errors)
    logging.getLogger("fedtier").addHandler(_Text())
    logging.getLogger("fedtier").setLevel(logging.INFO)
    logging.getLogger("fedtier.rounds").setLevel(logging.WARNING)  # the progress bar shows the rounds
    logging.getLogger("flwr").addFilter(lambda record: record.levelno >= logging.WARNING)
    with _until_exit, keeping_warnings():
        try:
            yield
        except Exception as error:
            if not _json_handlers():
                raise
            log.critical("%s: %s", type(error).__name__, error, exc_info=True, extra={"exit_status": 1})
            sys.exit(1)


def filter_terminal(shown: logging.Filter) -> None:
    """Only the text is filtered. A run's page needs every warning, since one of them says which names to hide."""
    for handler in logging.getLogger("fedtier").handlers:
        if isinstance(handler, _Text):
            handler.addFilter(shown)


def use_json(role: str) -> None:
    """From here to the command's end, whatever reaches standard error is JSON."""
    stream = _until_exit.enter_context(os.fdopen(os.dup(2), "w", encoding="ascii"))
    handler, root, flower = _Json(stream, role), logging.getLogger(), logging.getLogger("flwr")
    root.addHandler(handler)
    _until_exit.callback(root.removeHandler, handler)
    _until_exit.enter_context(_stray_lines(stream))
    ours = logging.getLogger("fedtier")
    ours.handlers = [other for other in ours.handlers if not isinstance(other, _Text)]
    logging.getLogger("fedtier.rounds").setLevel(logging.INFO)
    logging.captureWarnings(True)
    os.environ["TTY_COMPATIBLE"] = "0"  # no bar, even with FORCE_COLOR

    def without_its_console(_: logging.LogRecord) -> bool:  # which Flower adds when it is imported, later
        flower.handlers.clear()
        return True

    flower.addFilter(without_its_console)


def name_node(name: str, state: Path) -> None:
    for handler in _json_handlers():
        handler.node, handler.rows_file = name, state / ROWS_FILE


def _json_handlers() -> list[_Json]:
    return [handler for handler in logging.getLogger().handlers if isinstance(handler, _Json)]


@contextmanager
def _stray_lines(original: TextIO) -> Iterator[None]:
    """Log what goes straight to the descriptor, such as gRPC's message about a refused TLS handshake."""
    reading, writing = os.pipe()
    os.dup2(writing, 2)

    def relay() -> None:
        with os.fdopen(reading, encoding="utf-8", errors="replace") as lines:
            for line in iter(lines.readline, _END + "\n"):
                if text := line.rstrip():
                    level = next((level for start, level in _LEVELS.items() if re.match(start, text)), logging.INFO)
                    stray.log(level, "%s", text)

    stray, thread = logging.getLogger("fedtier.stderr"), threading.Thread(target=relay, daemon=True)
    thread.start()
    try:
        yield
    finally:
        sys.stderr.flush()
        os.dup2(original.fileno(), 2)
        os.write(writing, f"\n{_END}\n".encode())
        thread.join()
        os.close(writing)
