"""Where a deployed device's rows come from. They are read once per run, and a restart sees the same."""

import logging
from collections.abc import Callable

import safetensors.torch

from fedtier.common.config.importing import not_here
from fedtier.common.config.settings import Settings
from fedtier.common.errors import InputError, UnfitError
from fedtier.common.protocol.own_code import OwnCode
from fedtier.common.protocol.run_setup import RunSetup
from fedtier.common.storage.names import NodeKey
from fedtier.common.storage.store import Store
from fedtier.common.task.datasets import check_fit
from fedtier.common.task.examples import Examples, Rows
from fedtier.data.datasets import loaded, trial_of_loader
from fedtier.data.trial import device_share, numbered

log = logging.getLogger(__name__)
# Gives the rows, and the name that the device's random draws derive from.
Loader = Callable[[RunSetup], tuple[str, Rows]]


def partition_rows(partition: int, local: Settings, own: OwnCode) -> Loader:
    """One device's share of the source, cut as the server's settings say. Only the paths are this node's own."""

    def load(setup: RunSetup) -> tuple[str, Rows]:
        settings = setup.settings
        settings = settings.model_copy(update={"data": settings.data.with_paths_of(local.data)})
        if not settings.data.loader:
            return device_share(settings, setup.model.spec, partition)
        if not own.loader:
            raise not_here("data.loader", settings.data.loader)
        return numbered(trial_of_loader(settings, own.loader, own.task, devices=True).devices, partition)

    return load


def file_rows(source: str, name: str, own: OwnCode) -> Loader:
    def load(setup: RunSetup) -> tuple[str, Rows]:
        if not setup.settings.data.has_own_files:
            raise UnfitError(
                "a device started with --data never gives up a row, so its server needs data.public and data.test "
                "as paths of its own. `fedtier split` makes them."
            )
        rows = (
            _by_loader(source, setup, own) if own.loader or setup.settings.data.loader else _by_readers(source, setup)
        )
        log.info("read %d rows from %s", len(rows), source)
        return name, rows

    return load


def _by_readers(source: str, setup: RunSetup) -> Rows:
    from fedtier.data.reading import file_examples  # DuckDB, which other sources have no need of

    if not len(rows := file_examples(source, setup.model.spec, growing=True)):
        raise InputError(f"--data {source}: no row has a label that the public data knows. Check the label column.")
    return rows


def _by_loader(source: str, setup: RunSetup, own: OwnCode) -> Rows:
    if not own.loader:
        raise not_here("data.loader", setup.settings.data.loader)
    model = setup.model
    if model.spec.coding:
        raise UnfitError(
            "the run's model takes a table with categories, which only fedtier's own readers encode. "
            "Remove data.loader from this device's CONFIG, and give it such a table."
        )
    if not len(rows := loaded(own.loader, source, "--data", None if model.supervised else model.task)):
        raise InputError(f"--data {source}: data.loader finds no rows there. Check the path.")
    if model.supervised:
        check_fit(rows, model.spec, f"--data {source}")
    return rows


def remembered(load: Loader, store: Store) -> Loader:
    """For a log that is still growing. A dataset that is read lazily is not copied."""

    def once(setup: RunSetup) -> tuple[str, Rows]:
        if (saved := store.get(NodeKey.ROWS)) and (name := store.get(NodeKey.ROWS_OF)):
            tensors = safetensors.torch.load(saved)
            rows = Examples(setup.model.spec.stored(tensors["x"]), tensors["y"], tensors.get("group"))
            log.info("keeping the %d rows that this run began with", len(rows))
            return name.decode(), rows
        found, read = load(setup)
        if isinstance(read, Examples):
            store.put(NodeKey.ROWS, safetensors.torch.save({k: v for k, v in vars(read).items() if v is not None}))
            store.put(NodeKey.ROWS_OF, found.encode())
            store.commit()
        return found, read

    return once
