"""Where a deployed device's rows come from. They are read once per run, and a restart sees the same."""

import logging
from collections.abc import Callable

import safetensors.torch

from fedtier.common.config.settings import Settings
from fedtier.common.errors import InputError, UnfitError
from fedtier.common.protocol.run_setup import RunSetup
from fedtier.common.storage.store import Store
from fedtier.common.task.examples import Examples
from fedtier.data.trial import device_share

log = logging.getLogger(__name__)
# Gives the rows, and the name that the device's random draws derive from.
Loader = Callable[[RunSetup], tuple[str, Examples]]


def partition_rows(partition: int, local: Settings) -> Loader:
    """One device's share of the source, cut as the server's settings say. Only the paths are this node's own."""

    def load(setup: RunSetup) -> tuple[str, Examples]:
        settings = setup.settings
        data = settings.data.with_paths_of(local.data)
        return device_share(settings.model_copy(update={"data": data}), setup.model.spec, partition)

    return load


def file_rows(source: str, name: str) -> Loader:
    def load(setup: RunSetup) -> tuple[str, Examples]:
        from fedtier.data.reading import file_examples  # DuckDB, which a built-in source has no need of

        if not setup.settings.data.has_own_files:
            raise UnfitError(
                "a device started with --data never gives up a row, so its server needs data.public and data.test "
                "as paths of its own. `fedtier split` makes them."
            )
        rows = file_examples(source, setup.model.spec, growing=True)
        if not len(rows):
            raise InputError(f"--data {source}: no row has a label that the public data knows. Check the label column.")
        log.info("read %d rows from %s", len(rows), source)
        return name, rows

    return load


def remembered(load: Loader, store: Store) -> Loader:
    """For a log that is still growing."""

    def once(setup: RunSetup) -> tuple[str, Examples]:
        if (saved := store.get("rows")) and (name := store.get("rows/name")):
            rows = Examples(**safetensors.torch.load(saved))
            log.info("keeping the %d rows that this run began with", len(rows))
            return name.decode(), rows
        found, rows = load(setup)
        store.put("rows", safetensors.torch.save(vars(rows)))
        store.put("rows/name", found.encode())
        store.commit()
        return found, rows

    return once
