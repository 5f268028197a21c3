"""Large data that a deployed node keeps on disk and reads as if it were in memory.

Each item is a mapped file without a name, so nothing is left of it once it is unused or the process has ended. Its
pages count towards the process from the moment that they are read until the next `evict`.
"""

import io
import logging
import mmap
import os
import shutil
import tempfile
import threading
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np

from fedtier.common.runtime.heap import trim_heap

log = logging.getLogger(__name__)
LARGE_BYTES = 1 << 26  # from which a copy is worth avoiding
BLOCK_BYTES = 1 << 22  # that a pass over something large reads between two evictions
ALIGNMENT = 64  # bytes, as PyTorch aligns its own tensors
HEADROOM = 4  # times its size that an item must leave free on the disk, for the checkpoint
SPARE_FILES = 128  # that the process can still open afterwards: each item holds one for as long as it lives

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


def in_blocks(*arrays: Any) -> Iterator[Sequence[Any]]:
    """For one pass over arrays of one length: all of each, or a block of each with an eviction after it."""
    if (first := arrays[0]).nbytes < LARGE_BYTES:
        yield arrays
        return
    for start in range(0, len(first), step := max(1, BLOCK_BYTES * len(first) // first.nbytes)):
        yield [array[start : start + step] for array in arrays]
        evict()


def _open_files() -> int:
    """Zero where the system does not list them."""
    with suppress(FileNotFoundError):
        return len(list(Path("/dev/fd").iterdir()))
    return 0


class Spool:
    """Collects `size` bytes: on disk if they are many and it has room, and otherwise in memory as they come."""

    def __init__(self, size: int, aligned: int = 0) -> None:
        """On disk, the byte at the offset `aligned` gets an address that suits any array."""
        self._lead, self._size = -aligned % ALIGNMENT, size
        self._memory = io.BytesIO()  # it grows in place, and hands over its bytes without a copy
        self._file: io.FileIO | None = None
        self._written = self._checked = 0  # bytes: so far, and at the last look at the disk
        if _folder and would_spill(size):
            try:
                self._folder = next(one for one in (_folder, *_folder.absolute().parents) if one.exists())
                self._file = tempfile.TemporaryFile(buffering=0, prefix=".spill", dir=self._folder)  # noqa: SIM115
                self._close = weakref.finalize(self, self._file.close)  # also for a message that never ends
                self._file.seek(self._lead)
                if 0 < os.sysconf("SC_OPEN_MAX") <= _open_files() + SPARE_FILES:
                    raise OSError("this process is near its limit of open files")
                self._check_room()
            except OSError as error:
                self._go_on_in_memory(error)

    def _check_room(self) -> None:
        """Again and again, since the replies of all children arrive at once. A claimed size reserves nothing."""
        self._checked = self._written
        if shutil.disk_usage(self._folder).free < (HEADROOM + 1) * self._size - self._written:
            raise OSError(f"less than {HEADROOM} times as much would stay free")

    def write(self, data: memoryview) -> None:
        try:
            if self._file and self._written >= self._checked + BLOCK_BYTES:
                self._check_room()
            self._written += len(data)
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
        trim_heap()  # of the pieces that it arrived in, many of which gRPC may have read ahead
        with _lock:
            _mapped.add(mapping)
        return memoryview(mapping)[self._lead :]

    def _go_on_in_memory(self, error: OSError) -> None:
        megabytes, reason = self._size / 1e6, error.strerror or error
        log.warning("%.0f MB stay in memory, as %s cannot take them: %s", megabytes, _folder, reason)
        if self._file:
            self._file.seek(self._lead)
            shutil.copyfileobj(self._file, self._memory)
            self._close()
            self._file = None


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
