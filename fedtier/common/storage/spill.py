"""Large data that a deployed node keeps on disk and reads as if it were in memory.

Each item is a mapped file without a name, so nothing is left of it once it is unused or the process has ended. Its
pages count towards the process from the moment that they are read until the next `evict`.
"""

import ctypes
import io
import logging
import mmap
import shutil
import sys
import tempfile
import threading
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np

log = logging.getLogger(__name__)
LARGE_BYTES = 1 << 26  # from which a copy is worth avoiding
BLOCK_BYTES = 1 << 22  # that a pass over something large reads between two evictions
ALIGNMENT = 64  # bytes, as PyTorch aligns its own tensors
HEADROOM = 5  # times its size that the disk must have free, or an item could take the checkpoint's room

_folder: Path | None = None
_mapped: weakref.WeakSet[mmap.mmap] = weakref.WeakSet()
_lock = threading.Lock()


@contextmanager
def spilling_to(folder: Path) -> Iterator[None]:
    """For the whole process. Outside this block everything stays in memory. `folder` need not exist yet."""
    global _folder
    before, _folder = _folder, folder
    try:
        yield
    finally:
        _folder = before


def is_spilling() -> bool:
    return _folder is not None and hasattr(mmap, "MADV_DONTNEED")  # which Windows lacks


def would_spill(size: int) -> bool:
    return size >= LARGE_BYTES and is_spilling()


def evict() -> None:
    """Give back the pages that have been read. That is safe at any time and on any thread: they are read again."""
    if _mapped:
        with _lock:
            mappings = list(_mapped)
        for mapping in mappings:
            with suppress(OSError):  # a process may have locked its pages
                mapping.madvise(mmap.MADV_DONTNEED)


def trim_heap() -> None:
    """glibc keeps what tensors below 32 MiB have freed, where a model's one long vector cannot use it."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


def in_blocks(*arrays: Any) -> Iterator[Sequence[Any]]:
    """For one pass over arrays of one length: all of each, or a block of each with an eviction after it."""
    if (first := arrays[0]).nbytes < LARGE_BYTES:
        yield arrays
        return
    for start in range(0, len(first), step := max(1, BLOCK_BYTES * len(first) // first.nbytes)):
        yield [array[start : start + step] for array in arrays]
        evict()


class Spool:
    """Collects `size` bytes: on disk if they are many and it has room, and otherwise in memory as they come."""

    def __init__(self, size: int, aligned: int = 0) -> None:
        """On disk, the byte at the offset `aligned` gets an address that suits any array."""
        self._lead, self._size = -aligned % ALIGNMENT, size
        self._memory = io.BytesIO()  # it grows in place, and hands over its bytes without a copy
        self._file: io.FileIO | None = None
        if _folder and would_spill(size):
            try:
                folder = next(one for one in (_folder, *_folder.absolute().parents) if one.exists())
                if shutil.disk_usage(folder).free < HEADROOM * size:
                    raise OSError(f"less than {HEADROOM} times as much is free")
                self._file = tempfile.TemporaryFile(buffering=0, prefix=".spill", dir=folder)  # noqa: SIM115
                self._close = weakref.finalize(self, self._file.close)  # also for a message that never ends
                self._file.seek(self._lead)
            except OSError as error:
                _warn(size, error)

    def write(self, data: memoryview) -> None:
        try:
            while self._file and data:
                data = data[self._file.write(data) :]
        except OSError as error:
            self._go_on_in_memory(error)
        self._memory.write(data)

    def content(self) -> bytes | memoryview:
        """All that was written. Nothing may follow."""
        return self._mapping() or self._memory.getvalue()

    def array(self) -> np.ndarray:
        """As `content`, but it can be written to."""
        return np.frombuffer(self._mapping() or self._memory.getbuffer(), np.uint8)

    def _mapping(self) -> memoryview | None:
        if not self._file:
            return None
        try:
            mapping = mmap.mmap(self._file.fileno(), 0)
        except OSError as error:
            self._go_on_in_memory(error)
            return None
        self._close()
        with _lock:
            _mapped.add(mapping)
        return memoryview(mapping)[self._lead :]

    def _go_on_in_memory(self, error: OSError) -> None:
        assert self._file
        _warn(self._size, error)
        self._file.seek(self._lead)
        shutil.copyfileobj(self._file, self._memory)
        self._close()
        self._file = None


def _warn(size: int, error: OSError) -> None:
    log.warning("%.0f MB stay in memory, as %s cannot take them: %s", size / 1e6, _folder, error.strerror or error)


def spilled(data: memoryview) -> np.ndarray:
    """These bytes as an aligned array that can be written to. It is a copy, unless they are on disk already."""
    octets = np.frombuffer(data, np.uint8)
    if not would_spill(len(data)):
        return octets.copy()
    if isinstance(data.obj, mmap.mmap) and not data.readonly and not octets.ctypes.data % ALIGNMENT:
        return octets
    spool = Spool(len(data))
    for (block,) in in_blocks(data):
        spool.write(block)
    return spool.array()
