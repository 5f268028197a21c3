"""`fedtier simulate`."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from fedtier.cli.options import Config, Live, LogFormat, Logs, Overrides


class Engine(StrEnum):
    LOCAL = "local"
    FLOWER = "flower"


def simulate(
    config: Config = None,
    overrides: Overrides = None,
    out: Annotated[
        Path | None, typer.Option(metavar="RUN", help="The run's folder.", show_default="under runs/")
    ] = None,
    engine: Annotated[Engine, typer.Option(help="In this process, or on Flower's Simulation Engine.")] = Engine.LOCAL,
    live: Live = "",
    log_format: Logs = LogFormat.TEXT,
) -> None:
    """Train a whole fleet on this machine; with no CONFIG, on digits. The same command again resumes."""
    from fedtier.common.config.loading import load_settings
    from fedtier.common.config.released import resuming
    from fedtier.report.live import live_page

    settings = load_settings(config, overrides or [])
    with live_page(live, shared_log=log_format == LogFormat.JSON) as show:
        from fedtier.server.origin import origin_of
        from fedtier.server.progress import describe
        from fedtier.simulation.api import run
        from fedtier.simulation.run import prepare, released_out

        origin = origin_of(settings, config.parent if config else Path())
        name = config.stem if config else str(settings.data.source)
        out = out or released_out(settings, origin, name)
        settings = resuming(settings, out)
        result = run(prepare(settings, origin.trial(settings), origin), out, name, engine.value, show=show)
        print(describe(result.summary, result.out))
