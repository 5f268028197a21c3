"""Where a deployed device's rows come from. They are read once per run, and a restart sees the same."""

import logging
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import safetensors.numpy

from fedtier.client.snapshot import SNAPSHOT_FILE, keep, kept_index
from fedtier.common.config.importing import not_here
from fedtier.common.config.settings import Data, Settings
from fedtier.common.errors import InputError, UnfitError
from fedtier.common.protocol.messages import pack, unpack
from fedtier.common.protocol.own_code import OwnCode
from fedtier.common.protocol.run_setup import RunSetup
from fedtier.common.runtime.arrays import Array, to_numpy
from fedtier.common.storage.names import NodeKey
from fedtier.common.storage.store import Store
from fedtier.common.task.description import Description
from fedtier.common.task.examples import ArrayRows, Examples, Rows, RowsOf
from fedtier.common.task.spec import TaskSpec
from fedtier.common.unlogged import unlogged
from fedtier.data.describing import describe, describe_files, describe_labels
from fedtier.data.own import cut_source, description_of
from fedtier.data.reading import file_examples, fitting, no_usable_rows
from fedtier.data.schema.encoding import check_no_class_is_lost, class_keys, reading_for
from fedtier.data.shares import device_share, numbered
from fedtier.data.snapshots.reading import OnDisk, snapshot_rows
from fedtier.data.snapshots.writing import write_snapshot
from fedtier.data.stacking import take
from fedtier.data.streaming import Stream
from fedtier.data.table import Table

log = logging.getLogger(__name__)
# Returns the name that seeds the device's random draws, and its rows in the array library of the run's public rows.
Loader = Callable[[RunSetup], tuple[str, RowsOf[Array] | OnDisk]]


@dataclass(frozen=True)
class PartitionRows:
    """One device's share of the source, cut as the server's settings say. Only the paths are this node's own."""

    partition: int
    local: Settings
    own: OwnCode

    def load(self, setup: RunSetup, store: Store, state: Path) -> tuple[str, RowsOf[Array]]:
        return self._share(self._with_own_paths(setup.settings), setup.model.spec)

    def describe(self, settings: Settings, known: TaskSpec | None, store: Store) -> Description:
        settings = self._with_own_paths(settings)
        if known and (settings.data.loader or not settings.data.source):
            return describe_labels(self._share(settings, known)[1].y, class_keys(known))
        if not settings.data.source:
            raise UnfitError("--partition needs a CONFIG whose data.source names the files to cut up.")
        with unlogged():  # the source is cut again to train on, with the same warnings
            cut = cut_source(settings, known)
        name, rows = numbered(cut.devices, self.partition)
        if known:
            return description_of(replace(cut, devices={name: rows}), settings.data)
        return describe(take(cut.whole, rows), cut.data)

    def check_classes(self, spec: TaskSpec, store: Store) -> None:
        """There is nothing to check, as `describe` already did so when it cut up the source."""

    def _with_own_paths(self, settings: Settings) -> Settings:
        return settings.model_copy(update={"data": settings.data.with_paths_of(self.local.data)})

    def _share(self, settings: Settings, spec: TaskSpec) -> tuple[str, RowsOf[Array]]:
        if not settings.data.loader:
            return device_share(settings, spec, self.partition)
        if not self.own.loader:
            raise not_here("data.loader", settings.data.loader)
        from fedtier.data.datasets import trial_of_loader  # datasets are PyTorch's

        return numbered(trial_of_loader(settings, self.own.loader, self.own.task, devices=True).devices, self.partition)


@dataclass(frozen=True)
class FileRows:
    """A device's `--data`."""

    source: str
    name: str
    own: OwnCode

    def load(self, setup: RunSetup, store: Store, state: Path) -> tuple[str, RowsOf[Array] | OnDisk]:
        data, spec = setup.settings.data, setup.model.spec
        if not data.has_own_files:
            raise UnfitError(
                "a device started with --data never gives up a row, so its server must not cut public or test rows "
                "out of data.source. Remove data.source there, or give data.public and data.test as paths or as 0."
            )
        grouping = data if setup.settings.client.holdout or (data.group and setup.settings.privacy.epsilon) else None
        rows: RowsOf[Array]
        if self.own.loader or data.loader:
            rows = self._by_loader(data, spec)
        elif spec.schema.features:
            return self.name, self._by_snapshot(spec, store, grouping, state / SNAPSHOT_FILE)
        elif not len(rows := file_examples(self.source, spec, growing=True, grouping=grouping)):
            raise no_usable_rows(f"--data {self.source}", spec)
        log.info("read %d rows from %s", len(rows), self.source)
        return self.name, rows

    def describe(self, settings: Settings, known: TaskSpec | None, store: Store) -> Description:
        if not self.own.loader and not settings.data.loader:
            lengths: dict[str, int] = {}
            description = describe_files(self.source, settings.data, known, lengths)
            store.put(NodeKey.DESCRIBED, pack(lengths))  # committed with the reply
            return description
        if not known:
            raise UnfitError("its data.loader gives no columns to make a schema of.")
        return describe_labels(self._by_loader(settings.data, known).y, class_keys(known))

    def check_classes(self, spec: TaskSpec, store: Store) -> None:
        """Raises UnfitError if some rows have a class that no device has named."""

        def check(pieces: Iterable[Table]) -> None:
            for piece in pieces:
                check_no_class_is_lost(fitting([piece], spec), spec)

        if not self.own.loader:
            Stream(self.source, reading_for(spec, growing=True), known=True, lengths=_described(store)).fold(check)

    def _by_snapshot(self, spec: TaskSpec, store: Store, grouping: Data | None, path: Path) -> ArrayRows | OnDisk:
        write = partial(write_snapshot, path, self.source, spec, grouping)
        index = (kept := kept_index(path, store, write)) or write(_described(store))
        if not index.parts or not len(rows := snapshot_rows(path, index, spec)):
            raise no_usable_rows(f"--data {self.source}", spec)
        if kept:
            log.info("keeping the %d rows that this run began with", len(rows))
        else:
            keep(index, store)
            log.info("read %d rows from %s", len(rows), self.source)
        return rows

    def _by_loader(self, data: Data, spec: TaskSpec) -> Rows:
        if not self.own.loader:
            raise not_here("data.loader", data.loader)
        if spec.coding:
            raise UnfitError(
                "the run's model takes a table with categories, which only fedtier's own readers encode. "
                "Remove data.loader from this device's CONFIG, and give it such a table."
            )
        from fedtier.common.task.datasets import check_fit  # datasets are PyTorch's
        from fedtier.data.datasets import loaded

        if not len(rows := loaded(self.own.loader, self.source, "--data", self.own.task if spec.own_task else None)):
            raise InputError(f"--data {self.source}: data.loader finds no rows there. Check the path.")
        if not spec.own_task:
            check_fit(rows, spec, f"--data {self.source}")
        return rows


Origin = PartitionRows | FileRows


def _described(store: Store) -> Mapping[str, int]:
    return unpack(store.get(NodeKey.DESCRIBED) or pack({}), dict[str, int])


def remembered(origin: Origin, store: Store, state: Path) -> Loader:
    """Keep the rows for the whole run: in the checkpoint, unless they have a snapshot or are read lazily."""

    def once(setup: RunSetup) -> tuple[str, RowsOf[Array] | OnDisk]:
        if (saved := store.get(NodeKey.ROWS)) and (name := store.get(NodeKey.ROWS_OF)):
            tensors = safetensors.numpy.load(saved)
            rows = Examples(setup.model.spec.stored(tensors["x"]), tensors["y"], tensors.get("group"))
            log.info("keeping the %d rows that this run began with", len(rows))
            return name.decode(), rows.like(setup.shared.y)
        found, read = origin.load(setup, store, state)
        if isinstance(read, Examples) and not store.get(NodeKey.SNAPSHOT):
            arrays = {name: np.ascontiguousarray(to_numpy(x)) for name, x in vars(read).items() if x is not None}
            store.put(NodeKey.ROWS, safetensors.numpy.save(arrays))
            store.put(NodeKey.ROWS_OF, found.encode())
            store.commit()
        return found, read.like(setup.shared.y)

    return once
