"""What a node must remember: values by key, committed all at once or not at all."""

import sqlite3
import threading
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from enum import StrEnum
from pathlib import Path
from typing import Protocol

import xxhash

from fedtier.common.errors import InputError, RunError

FORMAT = 1
_PART = 1 << 26  # SQLite takes no value above 1 GB
_PENDING = 1 << 26  # bytes of values held in memory, beyond which they are written ahead of the commit
_SCHEMA = f"""
    BEGIN;
    CREATE TABLE entries (key TEXT PRIMARY KEY, digest BLOB NOT NULL) WITHOUT ROWID;
    CREATE INDEX entries_by_digest ON entries (digest);
    CREATE TABLE parts (digest BLOB NOT NULL, part INTEGER NOT NULL, data BLOB NOT NULL, PRIMARY KEY (digest, part));
    PRAGMA user_version = {FORMAT};
    COMMIT;
"""


class ChildKey(StrEnum):
    """All that a child's inbox and outbox store. On Flower's nodes, these are what travels with a device."""

    RUN = "run"
    BRIEF = "brief"
    FROZEN = "frozen"
    HELD = "held"
    LASTING = "held/lasting"
    PASSING = "held/passing"
    RESIDUAL = "residual"
    RESIDUAL_OF = "residual/of"


class Store(Protocol):
    def get(self, key: str) -> bytes | None: ...

    def put(self, key: str, value: bytes | None) -> None:
        """None removes the key."""

    def commit(self) -> None: ...


class MemoryStore(dict[str, bytes]):
    """For a node that need not outlive its process."""

    def put(self, key: str, value: bytes | None) -> None:
        if value is None:
            self.pop(key, None)
        else:
            self[key] = value

    def commit(self) -> None:
        """There is nothing more lasting to write to."""


class Scope:
    """One simulated node's part of a store. The owner commits, so all nodes resume from the same round."""

    def __init__(self, store: Store, name: str) -> None:
        self._store, self._prefix = store, f"{name}/"

    def get(self, key: str) -> bytes | None:
        return self._store.get(self._prefix + key)

    def put(self, key: str, value: bytes | None) -> None:
        self._store.put(self._prefix + key, value)

    def commit(self) -> None:
        """Left to the owner."""


class Checkpoint:
    """A store in an SQLite file that one process holds at a time.

    Equal values are kept once: thousands of simulated devices hold the same public rows.
    """

    def __init__(self, path: Path, *, bulk: bool = False) -> None:
        """`bulk`: for commits of many megabytes, which a write-ahead log would write twice."""
        self._path, self._pragmas = (
            path,
            ("page_size=65536", "journal_mode=DELETE") if bulk else ("page_size=16384", "journal_mode=WAL"),
        )
        self._replaced: set[tuple[bytes]] = set()  # digests that a key has had since the last commit
        self._lock = threading.Lock()
        self._digests: dict[str, bytes | None] = {}  # put, and not yet written
        self._values: dict[bytes, bytes] = {}
        self._pending, self._lost = 0, False  # their bytes; whether a write has failed
        with self._explained():
            self._db = sqlite3.connect(path, timeout=0, isolation_level=None, check_same_thread=False)
            try:
                self._open()
            except BaseException:
                self._db.close()
                raise

    def _open(self) -> None:
        for pragma in ("locking_mode=EXCLUSIVE", *self._pragmas, "secure_delete=OFF"):
            self._db.execute(f"PRAGMA {pragma}")
        self._db.executescript("PRAGMA synchronous=FULL; BEGIN EXCLUSIVE; COMMIT;")
        (version,) = self._db.execute("PRAGMA user_version").fetchone()
        if version == 0:
            self._db.executescript(_SCHEMA)
        elif version != FORMAT:
            raise InputError(f"{self._path} has format {version}, and this release reads {FORMAT}. Upgrade fedtier.")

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
            if name in ("SQLITE_NOTADB", "SQLITE_CORRUPT"):
                raise InputError(f"{self._path} is damaged: {error}. Restore it, or use another folder.") from None
            raise RunError(
                f"cannot write {self._path}: {error}. The last checkpoint is whole: put that right and start again."
            ) from error

    def get(self, key: str) -> bytes | None:
        with self._explained():
            if key in self._digests:
                digest = self._digests[key]
                return None if digest is None else self._values[digest]
            query = "SELECT data FROM entries JOIN parts USING (digest) WHERE key = ? ORDER BY part"
            parts = [data for (data,) in self._db.execute(query, (key,))]
            return b"".join(parts) if parts else None

    def put(self, key: str, value: bytes | None) -> None:
        digest = None if value is None else xxhash.xxh3_128_digest(value)
        with self._explained():
            self._digests[key] = digest
            if digest is not None and value is not None and digest not in self._values:
                self._values[digest] = value
                self._pending += len(value)
                if self._pending > _PENDING:
                    self._write()

    def commit(self) -> None:
        with self._explained():
            if self._digests or self._db.in_transaction:
                self._write(commit=True)

    def _write(self, *, commit: bool = False) -> None:
        """Into the open transaction, of which a crash leaves nothing."""
        db = self._db
        if self._lost:
            raise RunError(
                f"cannot write {self._path} after an earlier failure. The last checkpoint is whole: start again."
            )
        self._lost = True  # a failure may undo earlier writes too, and the rest must not be committed without them
        if not db.in_transaction:
            db.execute("BEGIN")
        for key in self._digests:
            self._replaced.update(db.execute("SELECT digest FROM entries WHERE key = ?", (key,)))
            db.execute("DELETE FROM entries WHERE key = ?", (key,))
        db.executemany("INSERT INTO entries VALUES (?, ?)", [entry for entry in self._digests.items() if entry[1]])
        for digest in {digest for digest in self._digests.values() if digest is not None}:
            value = memoryview(self._values[digest])
            parts = ((digest, at, value[at : at + _PART]) for at in range(0, len(value) or 1, _PART))
            db.executemany("INSERT OR IGNORE INTO parts VALUES (?, ?, ?)", parts)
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

    def close(self) -> None:
        """What was put since the last commit is dropped."""
        with self._lock:
            self._db.close()
