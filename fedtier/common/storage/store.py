"""What a node must remember: values by key, committed all at once or not at all."""

import io
import os
import sqlite3
import threading
from collections.abc import Collection, Iterator
from contextlib import closing, contextmanager, suppress
from enum import StrEnum
from pathlib import Path
from typing import Protocol

import xxhash

from fedtier.common.errors import InputError, RunError
from fedtier.common.storage.content import Content, blocks_of, hashed
from fedtier.common.storage.files import draft_of, writing
from fedtier.common.text import printable

FORMAT = 1
_PART = 1 << 22  # bytes of a value in one row, of which SQLite makes copies
_PENDING = 1 << 26  # bytes of values held in memory, beyond which they are written ahead of the commit
_LOG = 1 << 22  # bytes of the write-ahead log, beyond which it is folded into the file
_BULK_PAGE = 1 << 16  # bytes
_SCHEMA = f"""
    BEGIN;
    CREATE TABLE entries (key TEXT PRIMARY KEY, digest BLOB NOT NULL) WITHOUT ROWID;
    CREATE INDEX entries_by_digest ON entries (digest);
    CREATE TABLE parts (digest BLOB NOT NULL, part INTEGER NOT NULL, data BLOB NOT NULL, PRIMARY KEY (digest, part));
    PRAGMA user_version = {FORMAT};
    COMMIT;
"""
_TABLES = "SELECT type, name, tbl_name, sql FROM sqlite_master ORDER BY name"
_SIZES = ("page_size", "page_count", "freelist_count")
_HEADER = 100  # bytes at the start of every SQLite file
_REJOIN = "Restore it, or delete it: the node keeps its key and its model, and joins the run anew."


class ChildKey(StrEnum):
    """All that a child's inbox and outbox store. On Flower's nodes, these are what travels with a device."""

    RUN = "run"
    SETUP = "brief"
    FROZEN = "frozen"
    CACHED = "held"
    LASTING = "held/lasting"
    PASSING = "held/passing"
    RESIDUAL = "residual"
    RESIDUAL_OF = "residual/of"
    GROUP = "sum/group"
    SESSION = "sum/session"
    VECTOR = "sum/vector"
    BALANCE = "balance"
    REJECTED = "rejected"
    SOUND = "sound"
    LOCAL = "local"
    ANSWERS = "answers"


class ParentKey(StrEnum):
    """What an aggregator stores."""

    STATE = "state"
    AVERAGE = "average"
    CHOSEN = "chosen"
    REPUTATIONS = "record"
    CHILDREN = "children"
    GROUPS = "groups"
    FEED = "feed"
    STRATEGY = "strategy"


class Store(Protocol):
    def get(self, key: str) -> bytes | None: ...

    def put(self, key: str, value: Content | None) -> None:
        """None removes the key."""

    def commit(self) -> None: ...


class MemoryStore(dict[str, bytes]):
    """For a node that need not outlive its process."""

    def put(self, key: str, value: Content | None) -> None:
        if value is None:
            self.pop(key, None)
        else:
            self[key] = bytes(value)

    def commit(self) -> None:
        """There is nothing more lasting to write to."""


class Scope:
    """One simulated node's part of a store. The owner commits, so all nodes resume from the same round."""

    def __init__(self, store: Store, name: str) -> None:
        self._store, self._prefix = store, f"{name}/"

    def get(self, key: str) -> bytes | None:
        return self._store.get(self._prefix + key)

    def put(self, key: str, value: Content | None) -> None:
        self._store.put(self._prefix + key, value)

    def commit(self) -> None:
        """Left to the owner."""


class Checkpoint:
    """A store in an SQLite file that one process holds at a time.

    Equal values are kept once: thousands of simulated devices hold the same public rows. The whole file is checked
    when it is opened, so that damage is found before anything is built on it.
    """

    def __init__(self, path: Path, *, bulk: bool = False, remedy: str = _REJOIN, cache: Collection[str] = ()) -> None:
        """`bulk`: for commits of many megabytes, which a write-ahead log would write twice. `remedy`: for damage.

        The keys in `cache` are outside the commits, and are written only on closing. After a crash they are out of
        date, so their reader must be able to tell that, and to get them again.
        """
        self._path, self._remedy, self._cache = path, remedy, frozenset(cache)
        self._bulk = bulk
        self._cached: dict[str, bytes | None] = {}
        self._replaced: set[tuple[bytes]] = set()  # digests that a key has had since the last commit
        self._lock = threading.Lock()
        self._digests: dict[str, bytes | None] = {}  # put, and not yet written
        self._values: dict[bytes, Content] = {}
        self._pending, self._lost = 0, False  # their bytes; whether a write has failed
        with self._explained(), writing(path):
            if not path.exists():
                _create(path, page_size=_BULK_PAGE if bulk else 1024)  # a commit rewrites several pages whole
            if path.stat().st_size < _HEADER:  # SQLite would take it for a new database
                raise self._damaged("it is empty or cut short")
            self._db = sqlite3.connect(path, timeout=0, isolation_level=None, check_same_thread=False)
            try:
                self._db.execute("PRAGMA locking_mode=EXCLUSIVE")
                self._check()
                for pragma in (f"journal_mode={'DELETE' if bulk else 'WAL'}", "secure_delete=OFF", "synchronous=FULL"):
                    self._db.execute(f"PRAGMA {pragma}")
                (page,) = self._db.execute("PRAGMA page_size").fetchone()
                self._db.execute(f"PRAGMA wal_autocheckpoint={_LOG // page}")
                self._db.executescript("BEGIN EXCLUSIVE; COMMIT;")
            except BaseException:
                self._db.close()
                raise

    def _check(self) -> None:
        """The index holds a second copy of every key and digest, and each digest vouches for its value."""
        db = self._db
        try:
            db.executescript("BEGIN EXCLUSIVE; ROLLBACK;")  # the lock stays
            (version,) = db.execute("PRAGMA user_version").fetchone()
            if version > FORMAT:
                raise InputError(
                    f"{self._path} has format {version}, and this release reads {FORMAT}. Upgrade fedtier. "
                    f"If no later release wrote it, it is damaged. {self._remedy}"
                )
            with closing(sqlite3.connect(":memory:")) as blank:
                tables = blank.executescript(_SCHEMA).execute(_TABLES).fetchall()
            if version != FORMAT or db.execute(_TABLES).fetchall() != tables:
                raise self._damaged("its tables are not those of a checkpoint")
            if db.execute("PRAGMA integrity_check(1)").fetchone() != ("ok",):
                raise self._damaged("it fails SQLite's integrity check")
            for (digest,) in db.execute("SELECT DISTINCT digest FROM entries").fetchall():
                self._value(digest)
            db.executescript(f"BEGIN; PRAGMA user_version = {FORMAT}; ROLLBACK;")  # a header can forbid writing
        except (sqlite3.DatabaseError, UnicodeDecodeError) as error:
            name = getattr(error, "sqlite_errorname", "SQLITE_ERROR")
            writable = os.access(self._path, os.W_OK)
            if name in ("SQLITE_ERROR", "SQLITE_TOOBIG") or (name == "SQLITE_READONLY" and writable):
                raise self._damaged("SQLite cannot make sense of it") from None
            raise

    def _damaged(self, how: str) -> InputError:
        return InputError(f"{self._path} is damaged: {how}. {self._remedy}")

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            with self._lock:
                yield
        except sqlite3.DatabaseError as error:
            name = getattr(error, "sqlite_errorname", "")
            if name == "SQLITE_BUSY":
                raise InputError(
                    f"{self._path.parent} is in use by another process. Stop it, or use another folder."
                ) from None
            if name.startswith(("SQLITE_NOTADB", "SQLITE_CORRUPT")):
                raise self._damaged(printable(f"{error!s:.100}")) from None
            raise RunError(
                f"cannot write {self._path}: {error}. The last checkpoint is whole: put that right and start again."
            ) from error

    def get(self, key: str) -> bytes | None:
        with self._explained():
            if key in self._cached:
                return self._cached[key]
            if key in self._digests:
                digest = self._digests[key]
                return None if digest is None else bytes(self._values[digest])
            entry = self._db.execute("SELECT digest FROM entries WHERE key = ?", (key,)).fetchone()
            return self._value(entry[0]) if entry else None

    def _value(self, digest: bytes) -> bytes:
        parts = self._db.execute("SELECT CAST(data AS BLOB) FROM parts WHERE digest = ? ORDER BY part", (digest,))
        whole = io.BytesIO()  # it grows in place, and hands over its bytes without a copy
        whole.writelines(data or b"" for (data,) in parts)
        value = whole.getvalue()
        if xxhash.xxh3_128_digest(value) != digest:
            raise self._damaged("a value does not match its digest")
        return value

    def put(self, key: str, value: Content | None) -> None:
        with self._explained():
            if key in self._cache:
                self._cached[key] = None if value is None else bytes(value)
            else:
                self._stage(key, value)

    def _stage(self, key: str, value: Content | None) -> None:
        digest = self._digests[key] = None if value is None else _digest(value)
        if digest is not None and value is not None and digest not in self._values:
            self._values[digest] = value
            self._pending += len(value)
            if self._pending > _PENDING:
                self._write()

    def turn_to_bulk(self) -> None:
        """Before commits of many megabytes begin. In small pages and through the log, they take ten times the work."""
        with self._explained():
            if self._bulk or (db := self._db).in_transaction:
                return
            self._bulk = True
            db.execute("PRAGMA journal_mode=DELETE")
            page, pages, free = (db.execute(f"PRAGMA {name}").fetchone()[0] for name in _SIZES)
            if page < _BULK_PAGE and page * (pages - free) <= _PENDING:  # the file is rebuilt in memory
                db.executescript(f"PRAGMA temp_store=MEMORY; PRAGMA page_size={_BULK_PAGE}; VACUUM;")
                db.execute("PRAGMA cache_size=-2000")  # KiB. SQLite would go on caching as many pages as before

    def commit(self) -> None:
        with self._explained():
            if self._digests or self._db.in_transaction:
                self._write(commit=True)

    def _write(self, *, commit: bool = False) -> None:
        """Write the staged values into the open transaction, of which a crash leaves nothing."""
        db = self._db
        if self._lost:
            raise RunError(
                f"cannot write {self._path} after an earlier failure. The last checkpoint is whole: start again."
            )
        self._lost = True  # a failure may undo earlier writes too, and the rest must not be committed without them
        if not db.in_transaction:
            db.execute("BEGIN")
        for key, digest in list(self._digests.items()):
            if (old := db.execute("SELECT digest FROM entries WHERE key = ?", (key,)).fetchall()) == [(digest,)]:
                del self._digests[key]  # a commit that changes nothing then neither writes nor syncs
            else:
                self._replaced.update(old)
                db.execute("DELETE FROM entries WHERE key = ?", (key,))
        db.executemany("INSERT INTO entries VALUES (?, ?)", [entry for entry in self._digests.items() if entry[1]])
        for digest in {digest for digest in self._digests.values() if digest is not None}:
            if db.execute("SELECT 1 FROM parts WHERE digest = ?", (digest,)).fetchall():
                continue  # an earlier release may have cut it into other parts
            value = self._values[digest]
            blocks = blocks_of(value, _PART) if len(value) > _PART else [bytes(value)]
            parts = ((digest, number * _PART, block) for number, block in enumerate(blocks))
            db.executemany("INSERT INTO parts VALUES (?, ?, ?)", parts)
        if commit:
            # Last, because a page that is freed and used again in one transaction must be copied to the journal.
            unused = "DELETE FROM parts WHERE digest = ?1 AND NOT EXISTS (SELECT 1 FROM entries WHERE digest = ?1)"
            db.executemany(unused, self._replaced)
            self._replaced.clear()
            db.execute("COMMIT")
        self._digests, self._values, self._pending, self._lost = {}, {}, 0, False

    def clear(self, keep: Collection[str]) -> None:
        """Remove every other key, with the next commit."""
        with self._explained():
            keys = {key for (key,) in self._db.execute("SELECT key FROM entries")} | self._digests.keys()
            self._digests |= dict.fromkeys(keys.difference(keep))
            self._cached = {key: value for key, value in self._cached.items() if key in keep}

    def close(self) -> None:
        """What was put since the last commit is dropped."""
        with self._lock, closing(self._db), suppress(sqlite3.Error, RunError):  # a cache may be lost to a full disk
            if cached := self._cached:
                self._db.rollback()
                self._cached, self._digests = {}, {}
                for key, value in cached.items():
                    self._stage(key, value)
                self._write(commit=True)


def _digest(value: Content) -> bytes:
    return xxhash.xxh3_128_digest(value) if isinstance(value, bytes) else hashed(value, xxhash.xxh3_128())


def _create(path: Path, page_size: int) -> None:
    """The file appears with its tables or not at all, so an empty one is always a damaged one."""
    import filelock  # 10 ms that a restart is spared

    draft = draft_of(path)
    with filelock.FileLock(path.with_name(f".{path.name}.lock")):
        if path.exists():  # another process was quicker
            return
        # The log of a deleted database would be replayed into the new one.
        for stale in (draft, Path(f"{path}-wal"), Path(f"{path}-journal")):
            stale.unlink(missing_ok=True)
        with closing(sqlite3.connect(draft)) as db:
            db.executescript(f"PRAGMA page_size={page_size}; PRAGMA journal_mode=MEMORY; {_SCHEMA}")
        draft.replace(path)
