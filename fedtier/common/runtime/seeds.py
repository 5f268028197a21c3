"""Random draws that depend on what they are for, never on what was drawn before."""

import hashlib
import random
import threading
from collections.abc import Callable
from typing import Any, Self

import numpy as np

from fedtier.common.runtime.arrays import loaded_torch


def derive(*keys: int | str) -> int:
    """A 63-bit seed from, for example, (seed, purpose, round, node name)."""
    return int.from_bytes(hashlib.sha256(repr(keys).encode()).digest()[:8]) >> 1


def generator(*keys: int | str) -> np.random.Generator:
    return np.random.default_rng(derive(*keys))


def _generators() -> list[Any]:
    """Those that modules draw from. PyTorch's exist once it is imported, and CUDA's once it is in use."""
    return [torch.default_generator, *torch.cuda.default_generators[:1]] if (torch := loaded_torch()) else []


def global_states() -> list[Any]:
    """The states of Python's, NumPy's and PyTorch's global generators, in that order. They compare with `==`."""
    _, words, *rest = np.random.get_state()
    return [random.getstate(), (bytes(words), *rest), *(g.get_state().numpy().tobytes() for g in _generators())]  # type: ignore[arg-type]


class Stream:
    """A seeded stream for what users' code draws, such as initial weights, dropout and random transforms.

    Each `with` goes on from the last. The global generators of Python, NumPy and PyTorch serve the whole process, so
    threads take turns, and the generators' states are put back afterwards.
    """

    _lock = threading.RLock()

    def __init__(self, seed: int) -> None:
        self._seed = seed
        self._states: tuple[Any, Any] | None = None  # Python's and NumPy's
        self._torch = [type(shared)(shared.device).manual_seed(seed).get_state() for shared in _generators()]

    def __enter__(self) -> Self:
        self._lock.acquire()
        self._swap()
        return self

    def __exit__(self, *_: object) -> None:
        self._swap()
        self._lock.release()

    def _swap(self) -> None:
        states, self._states = self._states, (random.getstate(), np.random.get_state())
        if states:
            random.setstate(states[0])
            np.random.set_state(states[1])
        else:  # far quicker than making generators for their states
            random.seed(self._seed)
            np.random.seed(self._seed % 2**32)
        for i, (shared, state) in enumerate(zip(_generators(), self._torch, strict=False)):
            self._torch[i] = shared.get_state()
            shared.set_state(state)


def draws(work: Callable[[], object]) -> bool:
    """Whether `work` takes numbers from a global generator."""
    with Stream(0):
        before = global_states()
        work()
        return global_states() != before
