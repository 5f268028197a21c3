"""From the arguments of `fedtier.simulate` and `fedtier.compare` to settings, code and data."""

import copy
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import msgspec
from torch import nn
from torch.utils.data import Dataset

from fedtier.client.foreign import as_client
from fedtier.common.config.importing import name_of
from fedtier.common.config.loading import load_settings
from fedtier.common.config.released import resuming
from fedtier.common.config.settings import Settings
from fedtier.common.errors import InputError
from fedtier.common.protocol.own_code import OwnCode, as_task, without_objects
from fedtier.common.task.datasets import holds_rows_like, is_dataset, rows_of, spec_of
from fedtier.common.task.examples import Rows, joined
from fedtier.common.task.task import Task
from fedtier.data.datasets import trial_of, with_clients
from fedtier.data.splits.partition import device_name
from fedtier.data.trial import Trial
from fedtier.server.origin import Origin, origin_of

FROM_PYTHON = "__main__:model"  # stands for a module that was passed in
PathLike = str | os.PathLike[str]


@dataclass(frozen=True)
class Arguments:
    model: nn.Module | None
    train: Any
    test: Any
    public: Any
    task: Task | None
    clients: Sequence[Any] | Mapping[str, Any] | None
    config: PathLike | None
    settings: Mapping[str, object] | None

    def understood(
        self, run: Path | None, load: Callable[..., Settings] = load_settings
    ) -> tuple[Settings, Origin, str]:
        """The settings, the origin and a name for the run. `run` is the folder that may hold it already."""
        model, path = self.model, Path(self.config) if self.config else None
        if model is not None and not isinstance(model, nn.Module):
            raise InputError(f"model is a {type(model).__name__}. Give a torch.nn.Module, or a CONFIG as config=.")
        values, strategies = without_objects(self.settings)
        task = None if self.task is None else as_task(self.task, "task")
        clients = {name: as_client(one, f"clients[{key!r}]") for key, (name, one) in _named(self.clients or ()).items()}
        values |= {"data.task": name_of(task)} if task else {}
        values |= {"client.source": name_of(next(iter(clients.values())))} if clients else {}
        with_data = any(given is not None for given in (self.train, self.test, self.public, self.clients))
        settings = resuming(asked := load(path, values, demo=not with_data), run)
        given = OwnCode(
            None if model is None else lambda: copy.deepcopy(model),
            task,
            client=(lambda name, _: clients[name]) if clients else None,
            strategies=strategies,
        )
        origin = origin_of(settings, path.parent if path else Path(), given)
        origin = replace(origin, opaque=bool(task or clients or strategies))
        if model is not None:
            code = origin.code and msgspec.structs.replace(origin.code, source="")
            origin = replace(origin, architecture=settings.model.model_copy(update={"source": FROM_PYTHON}), code=code)
        if with_data:
            origin = replace(origin, datasets=self._trials(asked, origin.own.task, list(clients)))
        return settings, origin, path.stem if path else "python" if with_data else str(settings.data.source)

    def _trials(self, checked: Settings, task: Task | None, clients: list[str]) -> Callable[[Settings], Trial]:
        """The datasets are opened once, and divided anew for each seed."""
        if self.model is None or (self.train is None) == (not clients):
            raise InputError("with datasets, give model together with either train or clients.")
        if clients and self.test is None and self.public is None:
            raise InputError("clients keep their rows, so give test or public as well, to show what a row is like.")
        tests = self._tests_by_device(task)
        test = joined([rows for rows in tests.values() if rows]) if tests else _opened(self.test, "test", task)
        public = _opened(self.public, "public", task)
        several = self._by_device(test or public)
        idle: list[str] = [key for key in ("source", "test", "split", "loader") if key in checked.data.model_fields_set]
        idle = [key for key in idle if key != "source" or checked.data.paths().get("source")]
        undividable = several or clients or self.public is not None or isinstance(checked.data.public, str)
        if idle := idle + ["public"] * bool(checked.data.public and undividable):
            keys = ", ".join(f"data.{key}" for key in idle)
            raise InputError(f"{keys} would have no effect beside the datasets that are given. Remove that.")
        train: Rows | dict[str, Rows] = {}
        if several:
            train = {name: rows_of(part, f"train[{key!r}]", task) for key, (name, part) in several.items()}
        elif not clients:
            train = rows_of(self.train, "train", task)

        def trial(settings: Settings) -> Trial:
            made = replace(trial_of(settings, task, self.model, train, test, public), device_tests=tests)
            return with_clients(made, settings, dict.fromkeys(clients)) if clients else made

        return trial

    def _tests_by_device(self, task: Task | None) -> dict[str, Rows]:
        """Each device's test rows. Empty if `test` is one dataset."""
        tests, trains = _several(self.test), _several(self.train)
        if not tests or not all(is_dataset(part) for _, part in tests.values()):
            return {}
        if not trains or not all(is_dataset(part) for _, part in trains.values()):
            if any(isinstance(part, Dataset) for _, part in tests.values()):
                raise InputError("test has a dataset for each device, but train has not. Give both so, or neither.")
            return {}  # its rows are sequences
        if odd := [key for key in (*trains, *tests) if key not in trains or key not in tests]:
            lacking = "test" if odd[0] in trains else "train"
            raise InputError(f"{lacking}[{odd[0]!r}] is missing. Give train and test a dataset for the same devices.")
        found = {name: rows_of(tests[key][1], f"test[{key!r}]", task) for key, (name, _) in trains.items()}
        if not any(found.values()):
            raise InputError("train and test must both have rows.")
        if not task:
            spec_of({f"test[{key!r}]": found[name] for key, (name, _) in trains.items() if found[name]}, self.model)
        return found

    def _by_device(self, like: Rows | None) -> dict[object, tuple[str, Any]]:
        """Each device's name and dataset, by its key in `train`. Empty if that is one dataset."""
        parts = _several(self.train)
        datasets = (is_dataset(part) or (like and holds_rows_like(part, like)) for _, part in parts.values())
        return parts if all(datasets) else {}


def _opened(dataset: Any, place: str, task: Task | None) -> Rows | None:
    return None if dataset is None else rows_of(dataset, place, task)


def _several(given: Any) -> dict[object, tuple[str, Any]]:
    """As `_named`, for an argument that may hold a dataset for each device."""
    return _named(given) if type(given) is dict or isinstance(given, list | tuple) else {}


def _named(parts: Mapping[Any, Any] | Sequence[Any]) -> dict[object, tuple[str, Any]]:
    """Each part with its device's name, by its key or its number."""
    if isinstance(parts, Mapping):
        return {key: (str(key), part) for key, part in parts.items()}
    return {number: (device_name(number), part) for number, part in enumerate(parts)}
