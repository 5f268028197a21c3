"""The Flower app that `flwr run` starts, on the Simulation Engine or on SuperNodes."""

import functools
import importlib.util
import shlex
import sys
from contextlib import ExitStack
from pathlib import Path

from flwr.app import Context
from flwr.serverapp import Grid, ServerApp

from fedtier.common.config.loading import load_settings
from fedtier.common.config.released import as_released, resuming
from fedtier.common.config.settings import Settings
from fedtier.common.errors import InputError, RunError
from fedtier.common.protocol.run_setup import RunSetups
from fedtier.report.live import live_page
from fedtier.report.logged import keeping_warnings
from fedtier.server.folder import RunFolder
from fedtier.server.origin import origin_of
from fedtier.server.progress import describe, progress_bar
from fedtier.server.results import untrained
from fedtier.simulation.flower.nodes import NodeGrid, device_app, find_devices
from fedtier.simulation.flower.offline import offline_ray
from fedtier.simulation.grids import Fleet
from fedtier.simulation.run import default_out, load, released_out, run_over

_SIMULATED = Path(sys.argv[0]).stem == "flwr-simulation"
# Flower's simulation process imports this module and then starts Ray, so this must happen at import.
_while_flower_runs = ExitStack()
if _SIMULATED and importlib.util.find_spec("ray"):
    _while_flower_runs.enter_context(offline_ray())


def _arguments(context: Context) -> tuple[Path | None, tuple[str, ...]]:
    """CONFIG and the overrides, from the run config."""
    config, overrides = str(context.run_config["config"]), str(context.run_config["set"])
    try:
        return Path(config).absolute() if config else None, tuple(shlex.split(overrides))
    except ValueError as error:
        raise InputError(f"--run-config set = {overrides!r}: {error}. Write KEY=VALUE, with spaces between.") from None


def _settings(config: Path | None, overrides: tuple[str, ...], devices: int) -> Settings:
    return load_settings(config, [*overrides, f"topology.devices={devices}"])


@functools.lru_cache(maxsize=1)
def _fleet(config: Path | None, overrides: tuple[str, ...], devices: int, released: bool) -> Fleet:
    settings = _settings(config, overrides, devices)
    settings = as_released(settings) if released else settings
    origin = origin_of(settings, config.parent if config else Path())
    trial = origin.trial(settings)
    return Fleet(trial.devices, trial.paths, RunSetups(origin.own))


client = device_app(lambda context, devices, released: _fleet(*_arguments(context), devices, released))
server = ServerApp()


@server.main()
@keeping_warnings()
def main(grid: Grid, context: Context) -> None:
    config, overrides = _arguments(context)
    nodes = find_devices(grid, load_settings(config, overrides).topology.devices)
    given, home = _settings(config, overrides, len(nodes)), config.parent if config else Path()
    name, named = config.stem if config else str(given.data.source), str(context.run_config["out"])
    found = Path(named) if named else released_out(given, origin_of(given, home), name)
    settings = resuming(given, found)
    simulation = load(settings, home)
    out = (found or default_out(simulation.plan, name)).absolute()
    with (
        live_page(str(context.run_config.get("live", "")), shared_log=True) as show,  # the SuperLink keeps the log
        RunFolder(out, simulation.plan) as folder,
        progress_bar(folder, simulation.plan) as watch,
    ):
        show(out)
        store = folder.store if _SIMULATED else None
        summary = run_over(
            NodeGrid(grid, nodes, simulation.trial.devices, store, released=settings is not given),
            simulation,
            folder,
            watch,
        )
    print(describe(summary, out))
    if reason := untrained(summary):
        raise RunError(f"{reason}. The run is kept in {out}.")
