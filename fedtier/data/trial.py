"""One source cut up for a trial: test rows, public rows, and the rows of each device."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fedtier.common.errors import InputError
from fedtier.common.examples import Examples, Pools, Task
from fedtier.common.sampling import class_wise, split_public
from fedtier.common.seeds import generator
from fedtier.common.settings import Settings
from fedtier.data.builtin import SOURCES, Source
from fedtier.data.partition import partition

DEVICES = 20  # in a made-up partition, unless the settings say otherwise
DEVICES_PER_EDGE = 5
MOST_EDGES = 4


@dataclass(frozen=True)
class Trial:
    task: Task
    test: Examples
    pools: Pools
    devices: dict[str, Examples]  # by name, in the order of their partition numbers
    edges: dict[str, list[str]]  # the devices of each; empty in a flat topology


def load_trial(settings: Settings) -> Trial:
    return cut(SOURCES[settings.data.source](), settings)


def cut(source: Source, settings: Settings, public: Examples | None = None) -> Trial:
    """Take the public rows out of the source, unless they are given, and divide the rest."""
    rest = np.arange(len(source.train))
    if public is None:
        size = min(1000, len(rest) // 10) if settings.data.public is None else settings.data.public
        if size > len(rest) // 2:
            raise InputError(f"data.public = {size} is above half of the source's {len(rest)} rows. Use fewer.")
        # At least half of every class stays with the devices.
        taken = class_wise(source.train.y, size, generator(settings.seed, "public"), most=0.5)
        public, rest = source.train.take(taken), np.delete(rest, taken)
    count = settings.topology.devices or max(DEVICES, settings.topology.edges or 0)
    shares = partition(source.train.y[rest], count, settings.data, settings.seed)
    edges = min(MOST_EDGES, count // DEVICES_PER_EDGE) if settings.topology.edges is None else settings.topology.edges
    return assemble(
        source.task, source.test, public, [source.train.take(rest[rows]) for rows in shares], edges, settings.seed
    )


def assemble(task: Task, test: Examples, public: Examples, devices: Sequence[Examples], edges: int, seed: int) -> Trial:
    """Name the devices, and give each edge a run of neighbours."""
    if edges > len(devices):
        raise InputError(f"topology.edges = {edges} is above the {len(devices)} devices. Every edge needs a device.")
    names = [device_name(number) for number in range(len(devices))]
    groups = np.array_split(np.arange(len(names)), edges) if edges else []
    tree = {f"edge-{number}": [names[i] for i in group] for number, group in enumerate(groups)}
    return Trial(task, test, split_public(public, seed), dict(zip(names, devices, strict=True)), tree)


def device_name(partition: int) -> str:
    return f"device-{partition}"
