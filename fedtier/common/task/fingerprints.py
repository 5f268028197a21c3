"""Digests of tensors and of rows, by which a resumed run knows that it has the same ones."""

import hashlib
from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from fedtier.common.runtime.seeds import Stream
from fedtier.common.task.examples import Examples, LazyRows, Rows
from fedtier.common.task.trees import encode_tree

SAMPLED_ROWS = 32  # of a lazy dataset, which may be too large to read


def digest_of(tensors: Mapping[str, Tensor]) -> bytes:
    digest = hashlib.sha256()
    for name in sorted(tensors):
        digest.update(f"{name}{tuple(tensors[name].shape)}".encode())
        if tensors[name].numel():
            digest.update(tensors[name].cpu().reshape(-1).view(torch.uint8).numpy().data)
    return digest.digest()


def fingerprint(*parts: Rows) -> str:
    tensors: dict[str, Tensor] = {}
    for i, part in enumerate(parts):
        if isinstance(part, Examples):
            tensors |= {f"{i}x": part.x, f"{i}y": part.y}
        else:
            tensors[f"{i}x"] = torch.tensor([len(part), *(_sampled(part) or b"")])
    return digest_of(tensors).hex()[:16]


def repeatable(rows: Rows) -> bool:
    """Whether reading gives the same again under the same seed. It does not if a transform has its own generator."""
    return isinstance(rows, Examples) or _sampled(rows) is not None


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
