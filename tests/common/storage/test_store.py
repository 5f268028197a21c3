import random
import sqlite3
import tracemalloc
from contextlib import closing

import pytest

from fedtier.common.errors import InputError, RunError
from fedtier.common.storage.store import Checkpoint, Scope
from tests.damage import flipped


@pytest.fixture
def path(tmp_path):
    return tmp_path / "checkpoint.sqlite"


def commit(path, **values):
    with closing(Checkpoint(path)) as store:
        for key, value in values.items():
            store.put(key, value)
        store.commit()


def read(path, *keys):
    with closing(Checkpoint(path)) as store:
        return [store.get(key) for key in keys]


def test_only_what_was_committed_outlives_the_process(path):
    commit(path, a=b"1", b=b"2", empty=b"")
    with closing(Checkpoint(path)) as store:
        store.put("a", b"changed")
        store.put("b", None)
        store.put("c", b"new")
        assert [store.get(key) for key in "abc"] == [b"changed", None, b"new"]
    assert read(path, "a", "b", "c", "empty") == [b"1", b"2", None, b""]


def test_keys_that_share_a_value_change_independently(path):
    commit(path, a=b"same", b=b"same", c=b"same", d=b"other")
    commit(path, a=None, b=b"other", d=b"same")
    assert read(path, *"abcd") == [None, b"other", b"same", b"same"]


def test_the_file_grows_neither_with_equal_values_nor_with_replaced_ones(path):
    size = 200_000
    for round_id in range(10):
        commit(path, **dict.fromkeys("abcdefghij", bytes([round_id]) * size))
    assert path.stat().st_size < 3 * size


def test_scopes_are_apart_and_leave_the_commit_to_the_owner(path):
    with closing(Checkpoint(path)) as store:
        one, two = Scope(store, "one"), Scope(store, "two")
        one.put("key", b"1")
        one.commit()
        assert (one.get("key"), two.get("key")) == (b"1", None)
    with closing(Checkpoint(path)) as store:
        assert Scope(store, "one").get("key") is None


def test_a_store_in_use_is_refused(path):
    with closing(Checkpoint(path)), pytest.raises(InputError, match="in use"):
        Checkpoint(path)


def test_a_damaged_store_is_refused_and_left_as_it_is(path):
    path.write_bytes(b"no database" * 100)
    with pytest.raises(InputError, match="damaged"):
        Checkpoint(path)
    assert path.read_bytes() == b"no database" * 100


STORED = {f"device/{number}/held": random.Random(number).randbytes(20) for number in range(6)}
STORED |= {"twin": STORED["device/0/held"], "empty": b"", "long": bytes(range(1, 256)) * 300}


def whole_or_refused(path, content, bulk):
    """Whether a store with this content is refused. One that opens must hold what was stored, and take a commit."""
    path.write_bytes(content)
    try:
        store = Checkpoint(path, bulk=bulk)
    except InputError as error:
        assert str(path) in str(error) and "is damaged" in str(error)
        assert path.read_bytes() == content
        return True
    with closing(store):
        assert {key: store.get(key) for key in STORED} == STORED
        store.put("long", b"short")
        store.commit()
    return False


def stored(path, bulk):
    with closing(Checkpoint(path, bulk=bulk)) as store:
        for key, value in STORED.items():
            store.put(key, value)
        store.commit()
    return path.read_bytes()


@pytest.mark.parametrize("bulk", [False, True], ids=["node", "run"])
def test_a_flipped_bit_is_named_or_changes_nothing(path, bulk):
    good, rng = stored(path, bulk), random.Random(0)
    # Most of the file is padding or the long value. Headers, the schema, keys and indexes are the rest.
    structure = [
        at for at in range(100, len(good) - 1) if any(good[at - 1 : at + 2]) and good[at] + 1 != good[at + 1] != 1
    ]
    places = [*range(100), *rng.sample(structure, 400), *rng.sample(range(len(good)), 50)]
    refused = [whole_or_refused(path, flipped(good, at, rng.randrange(8)), bulk) for at in places]
    assert 300 < sum(refused) < len(refused)


@pytest.mark.parametrize("bulk", [False, True], ids=["node", "run"])
def test_a_store_that_is_cut_short_is_refused(path, bulk):
    good = stored(path, bulk)
    for size in (0, 1, 99, 100, 4096, *range(16384, len(good), 16384)):
        assert whole_or_refused(path, good[:size], bulk)
    assert whole_or_refused(path, bytes(len(good)), bulk)


def test_a_value_that_is_damaged_while_the_store_is_open_is_not_returned(path):
    commit(path, a=b"good")
    with closing(Checkpoint(path)) as store:
        store._db.execute("UPDATE parts SET data = x'00'")
        with pytest.raises(InputError, match="damaged"):
            store.get("a")


def test_a_store_that_was_deleted_after_a_crash_starts_empty(path):
    log = path.with_name(f"{path.name}-wal")
    with closing(Checkpoint(path)) as store:
        store.put("a", b"old")
        store.commit()
        left = log.read_bytes()
    path.unlink()
    log.write_bytes(left)
    assert read(path, "a") == [None]


def test_a_crash_while_a_store_is_made_leaves_none_that_seems_damaged(path, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(RunError):
        patch.setattr("fedtier.common.storage.store._SCHEMA", "CREATE TABLE half (way); CRASH")
        Checkpoint(path)
    commit(path, a=b"1")
    assert read(path, "a") == [b"1"]


def test_a_store_of_a_later_format_is_refused(path):
    with closing(sqlite3.connect(path)) as db:
        db.execute("PRAGMA user_version = 999")
    with pytest.raises(InputError, match="format 999"):
        Checkpoint(path)


@pytest.mark.parametrize("committed", [True, False])
def test_what_is_written_ahead_to_save_memory_lasts_only_with_the_commit(path, monkeypatch, committed):
    monkeypatch.setattr("fedtier.common.storage.store._PENDING", 1 << 20)
    store, values = Checkpoint(path), {str(i): bytes([i]) * (1 << 19) for i in range(40)}
    store.put("0", b"before")
    store.commit()
    tracemalloc.start()
    for key, value in values.items():
        store.put(key, value + b"!")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1 << 22
    assert store.get("0") == values["0"] + b"!"
    if committed:
        store.commit()
    store.close()
    store = Checkpoint(path)
    assert (store.get("0"), store.get("39")) == (
        (values["0"] + b"!", values["39"] + b"!") if committed else (b"before", None)
    )
    store.close()


def test_after_a_failed_write_nothing_more_is_committed(path):
    commit(path, a=b"before")
    with closing(Checkpoint(path)) as store:
        store._db.execute("PRAGMA max_page_count = 20")  # a full disk
        store.put("a", bytes(1 << 20))
        with pytest.raises(RunError, match="full"):
            store.commit()
        store.put("a", b"small")
        with pytest.raises(RunError, match="earlier failure"):
            store.commit()
    assert read(path, "a") == [b"before"]


def logged(path):
    return path.with_name(f"{path.name}-wal").stat().st_size


def test_a_commit_writes_little_more_than_what_has_changed(path):
    with closing(Checkpoint(path)) as store:
        sizes = []
        for changing in (b"a" * 20_000, b"b" * 20_000, b"b" * 20_000):
            store.put("same", bytes(100_000))
            store.put("changing", changing)
            store.commit()
            sizes.append(logged(path))
    assert 20_000 < sizes[1] - sizes[0] < 35_000 and sizes[2] == sizes[1]


def test_a_cache_is_written_only_on_closing_and_takes_nothing_uncommitted_with_it(path, monkeypatch):
    monkeypatch.setattr("fedtier.common.storage.store._PENDING", 1000)
    with closing(Checkpoint(path, cache=["model"])) as store:
        store.put("model", bytes(100_000))
        store.put("reply", b"committed")
        store.commit()
        assert store.get("model") == bytes(100_000) and logged(path) < 30_000
        store.put("reply", b"written ahead" * 100)
        store.put("other", b"pending")
    assert read(path, "model", "reply", "other") == [bytes(100_000), b"committed", None]


def test_clearing_removes_a_cache_from_memory_and_from_the_file(path):
    commit(path, model=b"old")
    with closing(Checkpoint(path, cache=["model"])) as store:
        assert store.get("model") == b"old"
        store.put("model", b"new")
        store.clear(keep=())
        assert store.get("model") is None
        store.commit()
    assert read(path, "model") == [None]


def test_a_cache_that_does_not_fit_the_disk_is_dropped(path):
    commit(path, model=b"old")
    with closing(Checkpoint(path, cache=["model"])) as store:
        store._db.execute("PRAGMA max_page_count = 20")
        store.put("model", bytes(1 << 20))
    assert read(path, "model") == [b"old"]


def test_a_value_that_was_stored_in_larger_parts_can_be_put_again(tmp_path, monkeypatch):
    value = bytes(range(200))
    for key, part in (("old", 128), ("new", 16)):
        monkeypatch.setattr("fedtier.common.storage.store._PART", part)
        checkpoint = Checkpoint(tmp_path / "state.sqlite")
        checkpoint.put(key, value)
        checkpoint.commit()
        assert checkpoint.get(key) == checkpoint.get("old") == value
        checkpoint.close()


def test_a_store_that_turns_to_bulk_keeps_its_values_its_lock_and_its_atomic_commits(path):
    commit(path, old=b"1")
    with closing(Checkpoint(path)) as store:
        store.put("staged", b"2")
        store.turn_to_bulk()
        with pytest.raises(InputError, match="in use"):
            Checkpoint(path)
        store.commit()
        store.put("old", b"never committed")
        store.turn_to_bulk()
        assert not path.with_name(f"{path.name}-wal").exists()
    assert read(path, "old", "staged") == [b"1", b"2"]
    with closing(sqlite3.connect(path)) as db:
        assert db.execute("PRAGMA page_size").fetchone() == (65536,)


def test_turning_to_bulk_commits_nothing_that_was_written_ahead(path, monkeypatch):
    monkeypatch.setattr("fedtier.common.storage.store._PENDING", 10)
    with closing(Checkpoint(path)) as store:
        store.put("early", bytes(100))
        store.turn_to_bulk()
    assert read(path, "early") == [None]
