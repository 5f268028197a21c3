"""Digests of arrays and of rows, by which a resumed run knows that it has the same ones."""

import hashlib
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from fedtier.common.runtime.arrays import Array
from fedtier.common.runtime.seeds import Stream
from fedtier.common.task.examples import Examples, LazyRows, RowsOf, Windows
from fedtier.common.task.log import Log
from fedtier.common.task.parts import pairs_in_parts, read_in_parts
from fedtier.common.task.spec import TaskSpec
from fedtier.common.task.trees import encode_tree, octets

SAMPLED_ROWS = 32  # of a lazy dataset that is not read whole
MOST_ROWS, MOST_BYTES = 100_000, 10**9  # that are read only to recognise them


def digest_of(tensors: Mapping[str, Array]) -> bytes:
    return _digest(tensors, lambda tensor: (tuple(tensor.shape), [tensor]))


def _digest(tensors: Mapping[str, Array], read: Callable[[Array], tuple[tuple[int, ...], Iterable[Array]]]) -> bytes:
    """`read` gives the shape that a tensor is taken to have, and its values in blocks."""
    digest = hashlib.sha256()
    for name in sorted(tensors):
        shape, blocks = read(tensors[name])
        digest.update(f"{name}{shape}".encode())
        for block in blocks:
            digest.update(octets(block).data)
    return digest.digest()


def fingerprint(*parts: RowsOf[Array]) -> str:
    """Of a lazy dataset, this covers only a sample."""
    return digest_of(_tensors(parts)).hex()[:16]


def full_fingerprint(spec: TaskSpec, *parts: RowsOf[Array]) -> str:
    """Cover every row, unless a user's task has too many. Lazy pairs give the same as they would in memory."""
    lazy = {i: part for i, part in enumerate(parts) if type(part) is LazyRows}
    if spec.own_task and _too_large(list(lazy.values())):
        return fingerprint(*parts)
    lazy = {i: part for i, part in lazy.items() if repeatable(part)}
    tensors = _tensors(parts, lazy)
    for i, part in lazy.items():
        tensors |= {f"{i}x": part, f"{i}y": part.y}

    def read(x: Array) -> tuple[tuple[int, ...], Iterable[Array]]:
        if not isinstance(x, LazyRows):
            return tuple(x.shape), [x]
        if spec.own_task:
            return (len(x),), (np.frombuffer(_encoded(some), np.uint8) for some in read_in_parts(x))
        return (len(x), *spec.shape), (some.x for some in pairs_in_parts(x))

    return _digest(tensors, read).hex()[:16]


def _too_large(parts: Sequence[LazyRows[Array]]) -> bool:
    sizes = (len(part) * len(_encoded(_read(part, 1))) for part in parts)
    return sum(map(len, parts)) > MOST_ROWS or sum(sizes) > MOST_BYTES


def expanded_fingerprint(spec: TaskSpec, *parts: RowsOf[Array]) -> str:
    """The fingerprint that release 0.1 stored for a table that now has codes. It hashes all expanded inputs."""

    def read(x: Array) -> tuple[tuple[int, ...], Iterable[Array]]:
        blocks = (spec.expanded(x[at : at + spec.block_rows]) for at in range(0, len(x), spec.block_rows))
        return (len(x), *spec.expanded(x[:0]).shape[1:]), blocks

    return _digest(_tensors(parts), read).hex()[:16]


def _tensors(parts: Iterable[RowsOf[Array]], skipped: Container[int] = ()) -> dict[str, Array]:
    tensors: dict[str, Array] = {}
    for i, part in enumerate(parts):
        if isinstance(part, Examples):
            tensors |= {f"{i}x": part.x, f"{i}y": part.y}
        elif isinstance(part, Windows):
            digest = hashlib.sha256(np.ascontiguousarray(part.numbers).data)
            for log in (source for source in part.sources if isinstance(source, Log)):
                digest.update(log.time.data)
                digest.update(log.values.ravel().data)
            tensors |= {f"{i}x": np.array([*digest.digest()], np.int64), f"{i}y": part.y}
        elif i not in skipped:
            tensors[f"{i}x"] = np.array([len(part), *(_sampled(part) or b"")], np.int64)
    return tensors


def repeatable(rows: RowsOf[Array]) -> bool:
    """Whether reading gives the same again under the same seed. It does not if a transform has its own generator."""
    return isinstance(rows, Examples | Windows) or _sampled(rows) is not None


def _sampled(rows: LazyRows[Array]) -> bytes | None:
    """The digest of some evenly spaced rows, or None if it cannot be relied on."""
    first, second = (_encoded(_read(rows, SAMPLED_ROWS)) for _ in range(2))
    return hashlib.sha256(first).digest() if first and first == second else None


def _read(rows: LazyRows[Array], count: int) -> list[Any]:
    with Stream(0):
        return rows.read(np.linspace(0, len(rows) - 1, min(len(rows), count), dtype=np.int64))


def _encoded(rows: list[Any]) -> bytes:
    """Empty if the rows hold objects of the user's own."""
    try:
        return encode_tree(rows)
    except TypeError:
        return b""
