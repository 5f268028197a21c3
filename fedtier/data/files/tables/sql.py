"""DuckDB, kept quiet and off the network, and the one way in which a user's text enters a query."""

import glob
import os
from functools import cache
from pathlib import Path

import duckdb

Cursor = duckdb.DuckDBPyConnection


@cache
def _database(process: int) -> Cursor:
    """One for each process: opening it takes longer than reading a small file, and its threads survive no fork."""
    return duckdb.connect(
        config={"autoinstall_known_extensions": False, "autoload_known_extensions": False, "temp_directory": ""}
    )


def cursor() -> Cursor:
    """A connection whose temporary tables end with it."""
    return _database(os.getpid()).cursor().execute("SET enable_progress_bar = false; SET TimeZone = 'UTC'")


def literal(text: str) -> str:
    return "'" + text.replace("'", "''") + "'"


def file(path: Path) -> str:
    """DuckDB takes every path for a pattern, and a relative one perhaps for a URL."""
    return literal(glob.escape(str(path.absolute())))
