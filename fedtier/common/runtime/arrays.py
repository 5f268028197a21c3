"""Arrays of NumPy or of PyTorch, for code that is written once for both. Nothing here imports PyTorch first."""

import functools
import importlib
import sys
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeAlias, TypeVar

import numpy as np

Array: TypeAlias = Any  # an ndarray or a Tensor, which have no static type in common
P = ParamSpec("P")
R = TypeVar("R")
LONG = 1 << 20  # entries, from which NumPy asks for huge pages
_OF_NUMPY = (np.ndarray, np.generic)


def loaded_torch() -> Any:
    """The module `torch` if this process has imported it, and otherwise None."""
    return sys.modules.get("torch")


def is_tensor(x: object) -> bool:
    return (torch := loaded_torch()) is not None and isinstance(x, torch.Tensor)


def is_numpy(x: object) -> bool:
    return isinstance(x, _OF_NUMPY)


def namespace(x: Array) -> Any:
    """The functions of the array API standard, for arrays like `x`. NumPy has them itself."""
    return np if is_numpy(x) else _torch_namespace()


@functools.cache
def _torch_namespace() -> Any:
    return importlib.import_module("array_api_compat.torch")


def to_numpy(x: Array) -> np.ndarray:
    """It shares the memory of a tensor on the CPU."""
    return np.asarray(x if is_numpy(x) else (x.detach() if x.requires_grad else x).cpu().numpy())


def like(x: Array, other: Array) -> Array:
    """`x` in the library and on the device of `other`, with its own type. It is copied only if it must be."""
    if is_numpy(other):
        return to_numpy(x)
    return (x if is_tensor(x) else loaded_torch().as_tensor(x)).to(other.device)


def on_cpu(x: Array) -> Array:
    return x if is_numpy(x) else x.cpu()


def empty(size: int, other: Array) -> Array:
    """A vector like `other`. NumPy asks for huge pages, so a long one is filled four times as fast as PyTorch's own."""
    if is_numpy(other) or (size >= LONG and other.is_cpu and type_name(other) == "float32"):
        return like(np.empty(size, type_name(other)), other)
    return other.new_empty(size)


def copied(x: Array) -> Array:
    if is_numpy(x):
        return x.copy()
    return empty(len(x), x).copy_(x) if x.ndim == 1 and len(x) >= LONG else x.clone()


def as_type(x: Array, dtype: str) -> Array:
    """`dtype` is a name such as "float32". An array of that type is not copied."""
    return x.astype(dtype, copy=False) if is_numpy(x) else x.to(getattr(loaded_torch(), dtype))


def type_name(x: Array) -> str:
    """Such as "float32", in both libraries."""
    return str(x.dtype).removeprefix("torch.")


def concatenate(parts: Sequence[Array], axis: int = 0) -> Array:
    return np.concatenate(parts, axis) if is_numpy(parts[0]) else loaded_torch().cat(list(parts), axis)


def zeros(shape: int | Sequence[int], other: Array) -> Array:
    """With the library, the device and the type of `other`."""
    return np.zeros(shape, other.dtype) if is_numpy(other) else other.new_zeros(shape)


def all_finite(x: np.ndarray) -> bool:
    """A long array is tested by its extremes, which takes no room."""
    return bool(np.isfinite(x if x.size < LONG else [x.min(), x.max()]).all())


def quietly(work: Callable[P, R]) -> Callable[P, R]:
    """Without NumPy's warnings of overflow, as in PyTorch. Whoever uses the result tests that it is finite."""
    return np.errstate(all="ignore")(work)
