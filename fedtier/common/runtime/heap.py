"""What glibc does with freed memory. Other C libraries are left as they are."""

import ctypes
import functools
import platform
from collections.abc import Iterator
from contextlib import contextmanager

M_TRIM_THRESHOLD, M_TOP_PAD, M_MMAP_THRESHOLD = -1, -2, -3
LARGEST_KEPT = 32 << 20  # bytes of a block. It is glibc's most, and where its own thresholds go by themselves
THREAD_HEAP = 2 * LARGEST_KEPT  # bytes of each heap of a thread. An empty one is unmapped unless the pad is as large
USUAL_PAD = 128 << 10


@functools.cache
def _glibc() -> ctypes.CDLL | None:
    return ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def trim_heap() -> None:
    """glibc keeps the pages that are freed within its heap, even those of a long vector that found a gap there."""
    if libc := _glibc():
        libc.malloc_trim(0)


@contextmanager
def keeping_freed_memory() -> Iterator[None]:
    """Keep the room of one step's arrays for the next. Fetching new pages can take a quarter of a step's time."""
    if not (libc := _glibc()):
        yield
        return
    libc.mallopt(M_MMAP_THRESHOLD, LARGEST_KEPT)
    libc.mallopt(M_TRIM_THRESHOLD, THREAD_HEAP)
    libc.mallopt(M_TOP_PAD, THREAD_HEAP)
    try:
        yield
    finally:
        libc.mallopt(M_TOP_PAD, USUAL_PAD)
        trim_heap()
