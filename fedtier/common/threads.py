"""Every core used, with results that do not depend on how many there are."""

import functools
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import TypeVar

import torch

Item = TypeVar("Item")
Result = TypeVar("Result")
_PREFIX = "fedtier-worker"


@functools.cache
def _pool() -> ThreadPoolExecutor:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return ThreadPoolExecutor(cores, _PREFIX, initializer=torch.set_num_threads, initargs=(1,))


@contextmanager
def one_thread_per_operation() -> Iterator[None]:
    """Hand the cores to `each`. Small products gain little from threads, and their sums would change with them."""
    before = torch.get_num_threads()
    if before == 1:
        yield
        return
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def each(work: Callable[[Item], Result], items: Sequence[Item], *, in_turn: bool = False) -> list[Result]:
    """`work` on every item: side by side where operations keep to one thread, else one after another."""
    nested = threading.current_thread().name.startswith(_PREFIX)
    if in_turn or nested or len(items) < 2 or torch.get_num_threads() > 1:
        return [work(item) for item in items]
    return list(_pool().map(work, items))


def dealt(items: Sequence[Item], most: int) -> list[Sequence[Item]]:
    """In order, in parts of up to `most`: one, or an even number for the cores to share.

    The number of cores has no say, because what is computed together is padded together, which changes the sums.
    """
    count = -(-len(items) // most)
    count = min(len(items), count + count % 2 * (count > 1))
    return [items[i * len(items) // count : (i + 1) * len(items) // count] for i in range(count)]
