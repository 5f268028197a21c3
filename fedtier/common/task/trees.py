"""Nested tensors, arrays and plain values as MessagePack. Unlike a pickle, it can name no code to run."""

import math
from collections.abc import Mapping
from typing import Any

import msgspec
import numpy as np
import torch
from PIL import Image

from fedtier.common.errors import MalformedError

_TORCH_TYPES = {str(value): value for value in vars(torch).values() if isinstance(value, torch.dtype)}


def _tagged(value: Any) -> Any:
    """Plain values stand for themselves. Anything else is a list that begins with its kind."""
    if isinstance(value, torch.Tensor):
        flat = value.detach().cpu().reshape(-1).contiguous()
        return [
            "tensor",
            str(value.dtype),
            value.shape[:],
            flat.view(torch.uint8).numpy().tobytes() if len(flat) else b"",
        ]
    if isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject:
        return ["array" if isinstance(value, np.ndarray) else "scalar", value.dtype.str, value.shape, value.tobytes()]
    if value is None or type(value) in (bool, int, float, str, bytes):
        return value
    if isinstance(value, Mapping):
        return ["dict", [[_tagged(key), _tagged(item)] for key, item in value.items()]]
    if type(value) in (list, tuple):
        return [type(value).__name__, [_tagged(item) for item in value]]
    if isinstance(value, Image.Image):
        return ["image", value.mode, value.size, value.tobytes(), value.getpalette()]
    raise TypeError(f"a {type(value).__name__} is no tensor, array, image, number, text, list, tuple or dict")


def _untagged(value: Any) -> Any:
    match value:
        case None | bool() | int() | float() | str() | bytes():
            return value
        case ["tensor", dtype, shape, bytes(data)]:
            kind = _TORCH_TYPES[dtype]
            return (torch.frombuffer(bytearray(data), dtype=kind) if data else torch.empty(0, dtype=kind)).view(shape)
        case ["array" | "scalar" as kind, str(dtype), shape, bytes(data)]:
            array = np.frombuffer(bytearray(data), dtype).reshape(shape)
            return array if kind == "array" else array[()]
        case ["dict", items]:
            return {_untagged(key): _untagged(item) for key, item in items}
        case ["list" | "tuple" as kind, items]:
            return (list if kind == "list" else tuple)(map(_untagged, items))
        case ["image", mode, size, bytes(data), palette] if math.prod(size) <= 8 * len(data):
            image = Image.frombytes(mode, size, data)
            if palette:
                image.putpalette(palette)
            return image
    raise ValueError("a value is of no known kind")


def encode_tree(value: object) -> bytes:
    """Raises TypeError for a value of any other type."""
    return msgspec.msgpack.encode(_tagged(value))


def decode_tree(data: bytes) -> Any:
    try:
        return _untagged(msgspec.msgpack.decode(data))
    except (msgspec.DecodeError, ValueError, TypeError, KeyError, RuntimeError, OverflowError) as error:
        raise MalformedError(f"nested values are damaged: {error!s:.200}") from None
