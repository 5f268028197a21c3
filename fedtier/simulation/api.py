"""`fedtier.simulate`: a simulation from Python."""

import copy
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import safetensors.torch
from torch import Tensor, nn
from torch.utils.data import Dataset

from fedtier.common.config.loading import load_settings
from fedtier.common.config.settings import Settings
from fedtier.common.errors import InputError, RunError
from fedtier.common.task.datasets import examples_of, spec_of
from fedtier.common.task.examples import Examples
from fedtier.data.builtin import Source
from fedtier.data.splits.partition import device_name
from fedtier.data.trial import Trial, assemble, cut
from fedtier.report.live import OFF, Show, live_page
from fedtier.server.folder import RunFolder
from fedtier.server.plan import Origin, origin_of
from fedtier.server.progress import progress_bar
from fedtier.server.rounds import Summary, untrained
from fedtier.simulation.run import Simulation, default_out, prepare, run_locally

Engine = Literal["local", "flower"]
FROM_PYTHON = "__main__:model"  # stands for a module that was passed in


@dataclass(frozen=True)
class Result:
    out: Path  # the RUN
    summary: Summary  # as in its summary.json

    @property
    def metrics(self) -> dict[str, Any]:
        return dict(self.summary["metrics"])

    def state_dict(self) -> dict[str, Tensor]:
        """The trained weights, for `load_state_dict`."""
        return safetensors.torch.load_file(self.out / "model.safetensors")


def simulate(
    model: nn.Module | None = None,
    train: Dataset[Any] | Sequence[Dataset[Any]] | None = None,
    test: Dataset[Any] | None = None,
    public: Dataset[Any] | None = None,
    *,
    config: str | os.PathLike[str] | None = None,
    settings: Mapping[str, object] | None = None,
    out: str | os.PathLike[str] | None = None,
    engine: Engine = "local",
    progress: bool = True,
    live: bool | str = False,
) -> Result:
    """Train as `fedtier simulate` does, resuming if `out` holds the same run.

    Args:
        model: Training starts from its weights, and leaves them as they are. None: `model.source`.
        train: (input, label) pairs. One dataset is divided as `[data]` and `[topology]` say; a list has a dataset
            per device. Whole-number labels mean classification, others regression. None: `data.source`.
        test: The rows that `metrics` are of.
        public: The public rows. None: `data.public` rows are taken out of a single `train`.
        config: A CONFIG file.
        settings: Values by key, such as {"server.rounds": 5}. They beat the file.
        out: The RUN. None: a folder under `runs/` named after the settings and the data.
        engine: `local`, or `flower` for Flower's Simulation Engine.
        progress: Whether to show a bar on standard error.
        live: Whether to serve the run's page while it trains: True for a free port on loopback, or "[HOST:]PORT".

    Raises:
        InputError: With every problem found, before anything is written.
    """
    path = Path(config) if config else None
    checked = load_settings(path, settings or {}, demo=train is None)
    origin = origin_of(checked, path.parent if path else Path())
    if model is not None:
        if not isinstance(model, nn.Module):
            raise InputError(f"model is a {type(model).__name__}. Give a torch.nn.Module, or a CONFIG as config=.")
        origin = Origin(
            checked.model.model_copy(update={"source": FROM_PYTHON}),
            lambda *_: copy.deepcopy(model),
            start=origin.start,
        )
    if train is None and test is None and public is None:
        trial = origin.trial(checked)
    elif model is None or train is None or test is None:
        raise InputError("with datasets, give model, train and test together.")
    else:
        trial = _trial(checked, model, train, test, public)
    name = path.stem if path else str(checked.data.source) if train is None else "python"
    with live_page("" if live is True else str(live or OFF)) as show:
        simulation = prepare(checked, trial, origin)
        return run(simulation, Path(out) if out else None, name, engine, progress, show, strict=False)


def run(
    simulation: Simulation,
    out: Path | None,
    name: str,
    engine: Engine,
    progress: bool = True,
    show: Show | None = None,
    *,
    strict: bool = True,
) -> Result:
    """If `strict`, a run in which no device's update was usable raises RunError, once its results are written."""
    if engine == "flower":
        from fedtier.simulation.flower.engine import flower_engine  # only this needs Ray

        carry = flower_engine()
    elif engine == "local":
        carry = run_locally
    else:
        raise InputError(f"engine = {engine!r} is unknown. Use local or flower.")
    out = out or default_out(simulation.plan, name)
    with RunFolder(out, simulation.plan) as folder, progress_bar(folder, simulation.plan, progress) as watch:
        if show:
            show(out)
        summary = carry(simulation, folder, watch)
    if strict and (reason := untrained(summary)):
        raise RunError(f"{reason}. The run is kept in {out}.")
    return Result(out, summary)


def _trial(
    settings: Settings,
    model: nn.Module,
    train: Dataset[Any] | Sequence[Dataset[Any]],
    test: Dataset[Any],
    public: Dataset[Any] | None,
) -> Trial:
    per_device = isinstance(train, Sequence) and all(isinstance(part, Dataset) for part in train)
    given: dict[str, Any] = {f"train[{i}]": part for i, part in enumerate(train)} if per_device else {"train": train}  # type: ignore[arg-type]
    datasets = given | {"test": test} | ({} if public is None else {"public": public})
    found: dict[str, Examples] = {k: rows for k, dataset in datasets.items() if (rows := examples_of(dataset, k))}
    if "test" not in found or not found.keys() & given.keys():
        raise InputError("train and test must both have rows.")
    spec, nothing = spec_of(model, found), found["test"].none()
    if not per_device:
        return cut(
            Source(spec, found["train"], found["test"]),
            settings,
            None if public is None else found.get("public", nothing),
        )
    if settings.topology.devices not in (None, len(given)):
        raise InputError(
            f"topology.devices = {settings.topology.devices}, but train has {len(given)} datasets. Remove the setting."
        )
    if idle := [f"data.{key}" for key in ("dirichlet", "labels", "public") if getattr(settings.data, key)]:
        raise InputError(f"{', '.join(idle)} can only divide a single train dataset, not a list of them. Remove that.")
    devices = {device_name(number): found.get(place, nothing) for number, place in enumerate(given)}
    return assemble(spec, found["test"], found.get("public", nothing), devices, settings, sites=[])
