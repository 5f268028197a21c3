"""Files that are whole or absent, whenever the process or the power stops."""

import os
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import msgspec
import xxhash

from fedtier.common.errors import RunError
from fedtier.common.storage.content import Content, blocks_of

_REPLACE_PAUSES = (0.01, 0.03, 0.1, 0.3, 1.0)  # seconds


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn a full disk, and any other failure to write `path`, into a message."""
    try:
        yield
    except OSError as error:
        raise RunError(f"cannot write {path}: {error.strerror}. Put that right and start again to resume.") from error


def write_atomically(path: Path, content: Content, mode: int = 0o666, *, durable: bool = True) -> None:
    """Unless `durable`, a power cut may lose the file."""
    with atomically(path, mode, durable=durable) as file:
        file.writelines(blocks_of(content))


def copy_atomically(source: Path, path: Path) -> None:
    with atomically(path) as file, source.open("rb") as original:
        shutil.copyfileobj(original, file)


def has_content(path: Path, content: Content) -> bool:
    """False if there is no such file."""
    try:
        with path.open("rb") as file:
            return all(file.read(len(block)) == bytes(block) for block in blocks_of(content)) and not file.read(1)
    except FileNotFoundError:
        return False


def draft_of(path: Path) -> Path:
    return path.with_name(f".{path.name}.part")


@contextmanager
def atomically(path: Path, mode: int = 0o666, *, durable: bool = True) -> Iterator[IO[bytes]]:
    """Open a draft that replaces `path` once it has been written whole."""
    draft = draft_of(path)
    with writing(path):
        try:
            draft.unlink(missing_ok=True)
            with open(draft, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
                yield file
                file.flush()
                if durable:
                    os.fsync(file.fileno())
            _replace(draft, path)
        finally:
            draft.unlink(missing_ok=True)
        if durable and hasattr(os, "O_DIRECTORY"):  # Windows cannot open a folder
            folder = os.open(path.parent, os.O_RDONLY | os.O_DIRECTORY)
            try:
                os.fsync(folder)
            finally:
                os.close(folder)


def _replace(draft: Path, path: Path) -> None:
    """Windows refuses to replace a file for as long as another process is reading it."""
    for pause in _REPLACE_PAUSES:
        try:
            draft.replace(path)
            return
        except PermissionError:
            time.sleep(pause)
    draft.replace(path)


def digest_of(path: Path) -> bytes:
    digest = xxhash.xxh3_128()
    with path.open("rb") as file:
        while part := file.read(1 << 20):
            digest.update(part)
    return digest.digest()


def as_json(value: object) -> bytes:
    """Indented JSON, for people to read."""
    return msgspec.json.format(msgspec.json.encode(value)) + b"\n"


def names_in(folder: Path) -> set[str]:
    """The folder's entries, except hidden ones and the lost+found of a fresh volume."""
    return {path.name for path in folder.iterdir() if not path.name.startswith(".")} - {"lost+found"}
