"""Tensors in the safetensors format, byte for byte as its library writes them, but without copying large ones."""

import functools
import importlib
from collections.abc import Mapping
from typing import Any

import msgspec
import numpy as np

from fedtier.common.runtime.arrays import Array, is_numpy, loaded_torch
from fedtier.common.storage.content import Pieces, assembled
from fedtier.common.task.trees import octets


def tensor_file(tensors: Mapping[str, Array], metadata: Mapping[str, str] | None = None) -> bytes | Pieces:
    """The same bytes from arrays of either library. Tensors may share their memory."""
    data = {name: octets(tensor) for name, tensor in tensors.items()}
    kinds = tuple((name, x.dtype, tuple(x.shape), len(data[name])) for name, x in tensors.items())
    header, order = _header(kinds, tuple((metadata or {}).items()), all(map(is_numpy, tensors.values())))
    return assembled([len(header).to_bytes(8, "little"), header, *(data[name] for name in order)])


@functools.lru_cache(maxsize=16)
def _header(
    kinds: tuple[tuple[str, Any, tuple[int, ...], int], ...], metadata: tuple[tuple[str, str], ...], numpy: bool
) -> tuple[bytes, list[str]]:
    """The library chooses the order and names the types. It is shown tensors with a further dimension of length 0."""
    xp, library = (np, "safetensors.numpy") if numpy else (loaded_torch(), "safetensors.torch")
    empty = {name: xp.empty((0, *shape), dtype=dtype) for name, dtype, shape, _ in kinds}
    header = msgspec.json.decode(importlib.import_module(library).save(empty, dict(metadata) or None)[8:])
    sizes, end = {name: size for name, _, _, size in kinds}, 0
    for name in (order := [name for name in header if name in sizes]):
        header[name] |= {"shape": header[name]["shape"][1:], "data_offsets": [end, end := end + sizes[name]]}
    text = msgspec.json.encode(header)
    return text + b" " * (-len(text) % 8), order
