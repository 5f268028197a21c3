import hashlib
import random

import numpy as np
import pytest

from fedtier.common.storage.content import Pieces, assembled, blocks_of, hashed
from fedtier.common.storage.files import has_content, write_atomically
from fedtier.common.storage.store import Checkpoint, MemoryStore
from tests.large import allocated


@pytest.mark.parametrize("sizes", [[], [3], [8], [0, 20, 0], [3, 3, 3, 3], [7, 1, 8, 17, 1]])
def test_blocks_have_the_size_asked_for_wherever_the_pieces_end(sizes):
    parts = [random.Random(i).randbytes(size) for i, size in enumerate(sizes)]
    whole = b"".join(parts)
    for content in (whole, Pieces(list(map(memoryview, parts)))):
        for start in range(len(whole) + 1):
            expected = [whole[at : at + 8] for at in range(start, len(whole), 8)]
            assert list(map(bytes, blocks_of(content, 8, start))) == expected


def test_small_parts_are_joined_and_large_ones_are_not_copied(scaled_down):
    assert assembled([b"a", np.ones(1, "<f4"), np.empty(0)]) == b"a\0\0\x80\x3f"
    values = np.arange(1 << 18, dtype=np.float32)
    content, peak = allocated(lambda: assembled([b"head", values, b"tail"]))
    assert peak < values.nbytes / 10 and content.bulk_offset == 4
    assert bytes(content) == b"head" + values.tobytes() + b"tail" and len(content) == values.nbytes + 8
    assert hashed(content, hashlib.sha256()) == hashlib.sha256(bytes(content)).digest()


def test_pieces_reach_a_checkpoint_and_a_file_without_being_joined(scaled_down, tmp_path, monkeypatch):
    monkeypatch.setattr("fedtier.common.storage.store._PART", 1 << 14)
    content, file = assembled([b"odd", np.arange(1 << 18)]), tmp_path / "file"
    store, in_memory = Checkpoint(tmp_path / "store"), MemoryStore()

    def keep():
        store.put("key", content)
        store.commit()
        write_atomically(file, content)
        return has_content(file, content)

    same, peak = allocated(keep)
    store.close()
    assert same and peak < len(content) / 10
    in_memory.put("key", content)
    store = Checkpoint(tmp_path / "store")
    assert store.get("key") == in_memory.get("key") == file.read_bytes() == bytes(content)
    store.close()


def test_a_file_that_is_longer_shorter_other_or_absent_lacks_the_content(tmp_path):
    (file := tmp_path / "file").write_bytes(b"abc")
    assert [has_content(file, one) for one in (b"abc", b"ab", b"abcd", b"abd", b"")] == [True] + [False] * 4
    assert not has_content(tmp_path / "absent", b"")
