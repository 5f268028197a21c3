"""What a node must remember: values by key, committed all at once or not at all."""

import hashlib
import sqlite3
import threading
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Protocol

from fedtier.common.errors import InputError, RunError

FORMAT = 1
_PART = 1 << 26  # SQLite takes no value above 1 GB
_SCHEMA = f"""
    BEGIN;
    CREATE TABLE entries (key TEXT PRIMARY KEY, digest BLOB NOT NULL) WITHOUT ROWID;
    CREATE INDEX entries_by_digest ON entries (digest);
    CREATE TABLE parts (digest BLOB NOT NULL, part INTEGER NOT NULL, data BLOB NOT NULL, PRIMARY KEY (digest, part));
    PRAGMA user_version = {FORMAT};
    COMMIT;
"""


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

    def __init__(self, path: Path) -> None:
        self._path = path
        self._lock = threading.Lock()
        self._digests: dict[str, bytes | None] = {}  # put since the last commit
        self._values: dict[bytes, bytes] = {}
        self._hashed: dict[int, bytes] = {}  # by the id of each of `_values`
        with self._explained():
            self._db = sqlite3.connect(path, timeout=0, isolation_level=None, check_same_thread=False)
            try:
                self._open()
            except BaseException:
                self._db.close()
                raise

    def _open(self) -> None:
        for pragma in ("locking_mode=EXCLUSIVE", "page_size=16384", "journal_mode=WAL", "secure_delete=OFF"):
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
        # Simulated devices put the very same object, which is hashed once.
        digest = None if value is None else self._hashed.get(id(value)) or hashlib.sha256(value).digest()
        with self._lock:
            self._digests[key] = digest
            if digest is not None and value is not None and self._values.setdefault(digest, value) is value:
                self._hashed[id(value)] = digest

    def commit(self) -> None:
        with self._explained(), self._db as db:
            if not self._digests:
                return
            db.execute("BEGIN")
            replaced: set[tuple[bytes]] = set()
            for key, digest in self._digests.items():
                replaced.update(db.execute("SELECT digest FROM entries WHERE key = ?", (key,)))
                db.execute("DELETE FROM entries WHERE key = ?", (key,))
                if digest is not None:
                    db.execute("INSERT INTO entries VALUES (?, ?)", (key, digest))
            unused = "DELETE FROM parts WHERE digest = ?1 AND NOT EXISTS (SELECT 1 FROM entries WHERE digest = ?1)"
            db.executemany(unused, replaced)
            for digest in {digest for digest in self._digests.values() if digest is not None}:
                value = memoryview(self._values[digest])
                parts = ((digest, at, value[at : at + _PART]) for at in range(0, len(value) or 1, _PART))
                db.executemany("INSERT OR IGNORE INTO parts VALUES (?, ?, ?)", parts)
            db.execute("COMMIT")
            self._digests.clear()
            self._hashed.clear()
            self._values.clear()

    def clear(self, keep: Collection[str]) -> None:
        """Remove every other key, with the next commit."""
        with self._explained():
            keys = {key for (key,) in self._db.execute("SELECT key FROM entries")} | self._digests.keys()
            self._digests |= dict.fromkeys(keys.difference(keep))

    def close(self) -> None:
        """What was put since the last commit is dropped."""
        with self._lock:
            self._db.close()
