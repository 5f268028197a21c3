import errno
import mmap
import random
import resource
import shutil
import signal
import sys
from pathlib import Path

import numpy as np
import pytest

from fedtier.common.storage.spill import Spool, evict, spilled, spilling_to
from tests.large import allocated, open_in, resident

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
DATA = random.Random(0).randbytes(1 << 20)


def open_files():
    return len(list(Path("/proc/self/fd").iterdir()))


def filled(aligned=0):
    spool = Spool(len(DATA), aligned)
    for at in range(0, len(DATA), 50_000):
        spool.write(memoryview(DATA)[at : at + 50_000])
    return spool.content()


def test_large_data_takes_memory_only_while_it_is_read_and_leaves_nothing_behind(spilling):
    files = open_files()
    content, peak = allocated(filled)
    assert peak < len(DATA) / 10 and resident(spilling) == [0] and not list(spilling.iterdir())
    assert content == DATA and resident(spilling) == [len(DATA)]
    evict()
    assert resident(spilling) == [0] and content == DATA
    del content
    Spool(len(DATA)).write(memoryview(b"never finished"))
    assert not resident(spilling) and open_files() <= files


def test_only_a_node_spills_and_its_folder_need_not_exist_yet(scaled_down, tmp_path):
    with spilling_to(tmp_path / "runs" / "new"):
        assert isinstance(filled(), memoryview) and not list(tmp_path.iterdir())
    assert isinstance(filled(), bytes)


@pytest.mark.parametrize(("aligned", "copies"), [(37, 0), (0, 1)])
def test_an_array_is_used_where_it_lies_only_if_it_is_aligned(spilling, aligned, copies):
    content = filled(aligned)
    array, peak = allocated(lambda: spilled(content[37:]))
    assert array.tobytes() == DATA[37:] and array.flags.writeable and array.ctypes.data % 64 == 0
    assert len(resident(spilling)) == 1 + copies and peak < len(DATA) / 10


def test_a_disk_with_little_room_is_left_to_the_checkpoint(spilling, monkeypatch, caplog):
    usage = shutil.disk_usage(spilling)._replace(free=4 * len(DATA))
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    array = spilled(memoryview(DATA))
    assert array.flags.writeable and np.array_equal(array, np.frombuffer(DATA, np.uint8))
    assert filled() == DATA and not resident(spilling) and "1 MB stay in memory" in caplog.text


def test_messages_that_begin_together_leave_the_checkpoint_its_room_too(spilling, monkeypatch):
    def usage(_):
        return disk._replace(free=8 * len(DATA) - sum(open_in(spilling)))

    disk = shutil.disk_usage(spilling)
    monkeypatch.setattr(shutil, "disk_usage", usage)
    spools = [Spool(len(DATA)) for _ in range(10)]
    for at in range(0, len(DATA), 50_000):
        for spool in spools:
            spool.write(memoryview(DATA)[at : at + 50_000])
            assert usage(spilling).free > 3.5 * len(DATA)
    contents = [spool.content() for spool in spools]
    assert contents == [DATA] * 10 and resident(spilling)


def test_many_messages_leave_open_files_for_the_checkpoint(spilling, monkeypatch):
    monkeypatch.setattr("fedtier.common.storage.spill.SPARE_FILES", 5)
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (open_files() + 15, limits[1]))
    try:
        contents = [filled() for _ in range(20)]
        with (spilling / "journal").open("wb"), (spilling / "status").open("wb"):
            assert contents == [DATA] * 20 and resident(spilling)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def test_a_write_that_fails_halfway_loses_nothing(spilling, caplog):
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (333_333, limits[1]))
    try:
        content = filled(5)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert content == DATA and "File too large" in caplog.text


def test_a_file_that_cannot_be_mapped_is_read_back(spilling, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENODEV, "No such device")

    monkeypatch.setattr(mmap, "mmap", refuse)
    assert filled(5) == DATA
