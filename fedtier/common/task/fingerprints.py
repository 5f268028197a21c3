"""Digests of tensors and of rows, by which a resumed run knows that it has the same ones."""

import hashlib
from collections.abc import Callable, Iterable, Mapping

import numpy as np
import torch
from torch import Tensor

from fedtier.common.runtime.seeds import Stream
from fedtier.common.task.examples import Examples, LazyRows, Rows, Windows
from fedtier.common.task.log import Log
from fedtier.common.task.spec import TaskSpec
from fedtier.common.task.trees import encode_tree

SAMPLED_ROWS = 32  # of a lazy dataset, which may be too large to read


def digest_of(tensors: Mapping[str, Tensor]) -> bytes:
    return _digest(tensors, lambda tensor: (tuple(tensor.shape), [tensor]))


def _digest(tensors: Mapping[str, Tensor], read: Callable[[Tensor], tuple[tuple[int, ...], Iterable[Tensor]]]) -> bytes:
    """`read` gives the shape that a tensor is taken to have, and its values in blocks."""
    digest = hashlib.sha256()
    for name in sorted(tensors):
        shape, blocks = read(tensors[name])
        digest.update(f"{name}{shape}".encode())
        for block in filter(Tensor.numel, blocks):
            digest.update(block.cpu().reshape(-1).view(torch.uint8).numpy().data)
    return digest.digest()


def fingerprint(*parts: Rows) -> str:
    return digest_of(_tensors(parts)).hex()[:16]


def expanded_fingerprint(spec: TaskSpec, *parts: Rows) -> str:
    """What release 0.1 noted for a table that now has codes. It takes as long as hashing all of the inputs."""

    def read(x: Tensor) -> tuple[tuple[int, ...], Iterable[Tensor]]:
        return (len(x), *spec.expanded(x[:0]).shape[1:]), map(spec.expanded, torch.split(x, spec.block_rows))

    return _digest(_tensors(parts), read).hex()[:16]


def _tensors(parts: Iterable[Rows]) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = {}
    for i, part in enumerate(parts):
        if isinstance(part, Examples):
            tensors |= {f"{i}x": part.x, f"{i}y": part.y}
        elif isinstance(part, Windows):
            digest = hashlib.sha256(np.ascontiguousarray(part.numbers).data)
            for log in (source for source in part.sources if isinstance(source, Log)):
                digest.update(log.time.data)
                digest.update(log.values.ravel().data)
            tensors |= {f"{i}x": torch.tensor([*digest.digest()]), f"{i}y": part.y}
        else:
            tensors[f"{i}x"] = torch.tensor([len(part), *(_sampled(part) or b"")])
    return tensors


def repeatable(rows: Rows) -> bool:
    """Whether reading gives the same again under the same seed. It does not if a transform has its own generator."""
    return isinstance(rows, Examples | Windows) or _sampled(rows) is not None


def _sampled(rows: LazyRows) -> bytes | None:
    """The digest of some evenly spaced rows, or None if it cannot be relied on."""
    some, digests = np.linspace(0, len(rows) - 1, min(len(rows), SAMPLED_ROWS), dtype=np.int64), set()
    for _ in range(2):
        with Stream(0):
            read = rows.read(some)
        try:
            digests.add(hashlib.sha256(encode_tree(read)).digest())
        except TypeError:  # the rows hold objects of the user's own
            return None
    return digests.pop() if len(digests) == 1 else None
