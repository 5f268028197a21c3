"""`fedtier compare`."""

import logging
import sys
from pathlib import Path
from typing import Annotated

import typer

from fedtier.cli.logs import filter_terminal
from fedtier.cli.options import Config, Overrides
from fedtier.common.errors import InputError


class _WarnOnce(logging.Filter):
    """Every seed reads the same files again, and every entry checks the same public rows."""

    def __init__(self) -> None:
        super().__init__()
        self._seen: set[object] = set()

    def filter(self, record: logging.LogRecord) -> bool:
        if not record.name.startswith(("fedtier.data", "fedtier.server.origin", "fedtier.server.plan")):
            return True
        new = record.getMessage() not in self._seen
        self._seen.add(record.getMessage())
        return new


def compare(
    config: Config = None,
    overrides: Overrides = None,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="The comparison's folder.", show_default="under runs/")
    ] = None,
    seeds: Annotated[int, typer.Option(metavar="N", help="How many seeds, counted from the CONFIG's.")] = 3,
    only: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME,...", help="The entries to run, such as default,fedavgm,public-only.", show_default="all"
        ),
    ] = None,
    epsilons: Annotated[
        list[str] | None,
        typer.Option(
            metavar="EPSILON,...",
            help="Also run the CONFIG with differential privacy, at each of these values, such as 1,3,8.",
        ),
    ] = None,
) -> None:
    """Set the presets beside training without federation, on the same split. The same command again resumes."""
    from fedtier.simulation.compare.entries import chosen, epsilons_in, seed_problems, settings_to_compare

    problems, budgets = seed_problems(seeds), []
    try:
        budgets = epsilons_in(epsilons)
    except InputError as error:
        problems += error.problems
    try:
        settings = settings_to_compare(config, overrides or [], epsilons=budgets)
        names = chosen(settings, only or [], budgets)
    except InputError as error:
        problems += error.problems
    if problems:
        raise InputError(*problems)

    from fedtier.report.comparison.text import comparison_text
    from fedtier.server.origin import origin_of
    from fedtier.simulation.compare import comparing

    filter_terminal(_WarnOnce())
    origin = origin_of(settings, config.parent if config else Path())
    title = config.stem if config else Path(str(settings.data.source)).name
    comparison, out = comparing.compare(settings, origin, title, names, seeds, out, sys.stderr.isatty(), budgets)
    print(f"{comparison_text(comparison)}\n\nThe page is {out / comparing.PAGE}")
