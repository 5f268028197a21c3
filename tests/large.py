"""Lets a model of a few megabytes count as large, and measures the memory that such data takes."""

import re
import tracemalloc
from contextlib import suppress
from pathlib import Path

SCALED_DOWN = {"LARGE_BYTES": 1 << 16, "BLOCK_BYTES": 1 << 14}


def allocated(work):
    """What `work` returns, and the most bytes of Python's and NumPy's that it held at once."""
    tracemalloc.start()
    try:
        return work(), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def resident(folder):
    """For each file in `folder` that this process has mapped, the bytes that are in its memory."""
    pattern = rf"{re.escape(str(folder))}/.*\(deleted\)\n(?:.*\n)*?Rss: +(\d+) kB"
    return [1024 * int(size) for size in re.findall(pattern, Path("/proc/self/smaps").read_text())]


def open_in(folder):
    """The size of each file in `folder` that this process has open."""
    sizes = []
    for path in Path("/proc/self/fd").iterdir():
        with suppress(FileNotFoundError):  # it has been closed meanwhile
            sizes += [path.stat().st_size] if path.readlink().parent == folder else []
    return sizes
