"""The data of a run: its task, test rows and public rows and, in a trial, the rows of each device."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeVar

import msgspec
import numpy as np
import torch

from fedtier.common.config.importing import names_code
from fedtier.common.config.settings import Data, Settings
from fedtier.common.errors import InputError, UnfitError
from fedtier.common.model.architectures import Factory
from fedtier.common.task.examples import Examples, Indices, Pools, Rows
from fedtier.common.task.sampling import split_public
from fedtier.common.task.spec import TaskSpec
from fedtier.common.text import printable
from fedtier.data.builtin import SOURCES, Source
from fedtier.data.schema.inference import taken_over, with_shares
from fedtier.data.splits.cutting import Site, public_rows
from fedtier.data.splits.partition import made_up

DEVICES_PER_EDGE = 5  # in a made-up partition, unless the settings say otherwise
MOST_EDGES = 4
T = TypeVar("T")


@dataclass(frozen=True)
class Trial:
    spec: TaskSpec
    test: Rows
    pools: Pools
    devices: dict[str, Rows]  # by name, in the order of their partition numbers; none if they keep their files
    edges: dict[str, list[str]]  # the devices of each; empty in a flat topology
    sites: dict[str, Site] = field(default_factory=dict)  # those that the test rows name
    paths: dict[str, str | None] = field(default_factory=dict)  # of the devices that are the user's own clients


def load_trial(
    settings: Settings, start: TaskSpec | None = None, *, devices: bool = True, own: Factory | None = None
) -> Trial:
    """`start` is the task of an earlier run. Without `devices`, the source is read only if rows must be cut from it."""
    data = settings.data
    if data.source in SOURCES and data.kind == "regression":
        raise InputError(f"data.task cannot apply to the built-in {data.source}. Remove that, or set data.source.")
    if data.source in SOURCES and data.integers == "ids":
        raise InputError(f'data.integers = "ids" is for .npz files, and {data.source} has images. Remove it.')
    if data.source in SOURCES and not isinstance(data.public, str) and not isinstance(data.test, str):
        source = SOURCES[data.source]()
        if start and (start.shape, start.classes) != (source.spec.shape, source.spec.classes):
            raise InputError(f"model.start was trained for other inputs or classes than {data.source}'s. Remove it.")
        return cut(source, settings)
    return _from_files(settings, start, devices or not data.has_own_files, own)


def described(data: Data, devices: bool) -> str:
    if data.source in SOURCES:
        source = f"the built-in {data.source}"
    else:
        source = data.source if data.source and (devices or not data.has_own_files) else "the devices' own files"
    others = [f"{name} rows from {path}" for name, path in data.paths().items() if name != "source"]
    return printable(", ".join([source, *others]))


def _from_files(settings: Settings, spec: TaskSpec | None, with_devices: bool, factory: Factory | None) -> Trial:
    from fedtier.data import integers, own, reading  # DuckDB, which a built-in source has no need of
    from fedtier.data.splits.sites import held_out_sites, named_sites

    data, public, test = settings.data, None, None
    source = SOURCES[data.source]() if data.source in SOURCES else None
    spec = source.spec if source else spec and taken_over(spec, data)
    if isinstance(data.public, str):
        settled = settings if spec else integers.with_integers(settings, factory)
        spec, public = reading.public_examples(data.public, settled.data, spec)
        if isinstance(data.test, str):
            reading.warn_of_overlap(data.public, data.test)
    devices: dict[str, Examples] = {}
    sites: list[str] | None = []
    divided = None
    if source:
        test = reading.file_examples(data.test, source.spec) if isinstance(data.test, str) else source.test
        return cut(Source(source.spec, source.train, test), settings, public)
    if with_devices:
        if data.source is None:
            raise InputError(
                "data.source is not set, so there are no rows to cut up. "
                "Set it or, for a server, give data.public and data.test as paths of its own."
            )
        divided = own.cut_source(settings, spec, factory)
        own.warn_of_shared_groups(divided)
        test, taken, devices = own.encode_cut(divided)
        spec, sites, public = divided.spec, divided.sites, public or taken
    assert spec and public is not None, "either the source or data.public has been read"
    if isinstance(data.test, str):
        files = reading.labelled_files(data.test, spec, replace(reading.reading_of(data, spec), skipped=frozenset()))
        test, tested = files.rows, named_sites(divided, files, data) if divided else {}
    else:
        tested = held_out_sites(divided) if divided else {}
    if not test:
        raise InputError("data.test leaves no row with a known label to test on. Raise the share, or give more rows.")
    if names_code(data.task):  # the user's loss is taken as it is, unless the settings ask
        spec = msgspec.structs.replace(spec, shares=())
    else:
        spec = with_shares(spec, torch.cat([rows.y for rows in (public, *devices.values())]), data)
    return replace(assemble(spec, test, public, devices, settings, sites), sites=tested)


def device_share(settings: Settings, spec: TaskSpec, partition: int) -> tuple[str, Rows]:
    """One device's name and rows, for a node that has the source but not the server's own files."""
    data = settings.data
    if data.source in SOURCES:
        train = SOURCES[data.source]().train
        name, rows = numbered(_divided(train, settings, not isinstance(data.public, str))[1], partition)
        return name, train.take(rows)
    if not data.source:
        raise UnfitError("--partition needs a CONFIG whose data.source names the files that the server cuts up.")
    from fedtier.data import own

    return numbered(own.encode_cut(own.cut_source(settings, spec))[2], partition)


def numbered(shares: Mapping[str, T], partition: int) -> tuple[str, T]:
    if partition >= len(shares):
        raise UnfitError(f"--partition {partition}: the run has {len(shares)} devices. Number them from 0.")
    return list(shares.items())[partition]


def _divided(train: Rows, settings: Settings, with_public: bool) -> tuple[Indices, dict[str, Indices]]:
    """The public rows, and each device's."""
    taken = public_rows(train.y, settings) if with_public else np.empty(0, np.int64)
    rest = np.delete(np.arange(len(train)), taken)
    return taken, {name: rest[rows] for name, rows in made_up(train.y[rest], settings).items()}


def cut(source: Source, settings: Settings, public: Rows | None = None) -> Trial:
    """Take the public rows out of the source, unless they are given, and divide the rest."""
    taken, shares = _divided(source.train, settings, public is None)
    devices = {name: source.train.take(rows) for name, rows in shares.items()}
    return assemble(source.spec, source.test, source.train.take(taken) if public is None else public, devices, settings)


def assemble(
    spec: TaskSpec,
    test: Rows,
    public: Rows,
    devices: Mapping[str, Rows],
    settings: Settings,
    sites: Sequence[str] | None = None,
) -> Trial:
    """`sites` has each device's, or an empty name if it has none. None: the devices are made up, and so are edges."""
    if settings.data.asks_for_balance and not spec.shares:
        spec = with_shares(spec, torch.cat([rows.y for rows in (public, *devices.values())]), settings.data)
    if spec.classes:
        counts = torch.full((spec.outputs,), 0.5, dtype=torch.float64)
        for rows in devices.values():
            counts += torch.bincount(rows.y, minlength=spec.outputs)
        prior = spec.shares or tuple((counts / counts.sum()).tolist())
        spec = msgspec.structs.replace(spec, prior=prior if devices or (spec.shares and settings.data.shares) else ())
    tree = tree_of(list(devices), sites, settings.topology.edges) if devices else {}
    return Trial(spec, test, split_public(public, settings.seed), dict(devices), tree)


def tree_of(names: Sequence[str], sites: Sequence[str] | None, edges: int | None) -> dict[str, list[str]]:
    """An edge for each site or, if another number of edges is asked for, for each run of neighbours."""
    by_site: dict[str, list[str]] = {}
    for name, site in zip(names, sites or (), strict=False):
        if site:
            by_site.setdefault(site, []).append(name)
    if edges is None:
        edges = min(MOST_EDGES, len(names) // DEVICES_PER_EDGE) if sites is None else len(by_site)
    if edges == len(by_site):
        return by_site
    if edges > len(names):
        raise InputError(f"topology.edges = {edges} is above the {len(names)} devices. Every edge needs a device.")
    runs = np.array_split(np.arange(len(names)), edges) if edges else []
    return {f"edge-{number}": [names[i] for i in run] for number, run in enumerate(runs)}
