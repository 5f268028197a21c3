"""Random draws that depend on what they are for, never on what was drawn before."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


def derive(*keys: int | str) -> int:
    """A 63-bit seed from, for example, (seed, purpose, round, node name)."""
    return int.from_bytes(hashlib.sha256(repr(keys).encode()).digest()[:8]) >> 1


def generator(*keys: int | str) -> np.random.Generator:
    return np.random.default_rng(derive(*keys))


@contextmanager
def torch_seeded(seed: int) -> Iterator[None]:
    """Seed what modules draw from (initial weights, dropout), and put the caller's state back afterwards."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield
