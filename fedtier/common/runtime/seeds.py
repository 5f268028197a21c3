"""Random draws that depend on what they are for, never on what was drawn before."""

import hashlib
import threading
from collections.abc import Callable
from typing import Self

import numpy as np
import torch


def derive(*keys: int | str) -> int:
    """A 63-bit seed from, for example, (seed, purpose, round, node name)."""
    return int.from_bytes(hashlib.sha256(repr(keys).encode()).digest()[:8]) >> 1


def generator(*keys: int | str) -> np.random.Generator:
    return np.random.default_rng(derive(*keys))


def _generators() -> list[torch.Generator]:
    """Those that modules draw from. CUDA's exist once it is in use."""
    return [torch.default_generator, *torch.cuda.default_generators[:1]]


class Stream:
    """A seeded stream for what modules draw, such as initial weights and dropout. Each `with` goes on from the last.

    PyTorch has one generator for the whole process, so threads take turns, and its state is put back afterwards.
    """

    _lock = threading.RLock()

    def __init__(self, seed: int) -> None:
        self._states = [torch.Generator(shared.device).manual_seed(seed).get_state() for shared in _generators()]

    def __enter__(self) -> Self:
        self._lock.acquire()
        self._swap()
        return self

    def __exit__(self, *_: object) -> None:
        self._swap()
        self._lock.release()

    def _swap(self) -> None:
        for i, (shared, state) in enumerate(zip(_generators(), self._states, strict=False)):
            self._states[i] = shared.get_state()
            shared.set_state(state)


def draws(work: Callable[[], object]) -> bool:
    """Whether `work` takes random numbers from PyTorch."""
    with Stream(0):
        before = [shared.get_state() for shared in _generators()]
        work()
        return any(
            not torch.equal(state, shared.get_state()) for state, shared in zip(before, _generators(), strict=False)
        )
