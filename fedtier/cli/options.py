"""Arguments that several commands take."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from fedtier.cli.logs import use_json


class LogFormat(StrEnum):
    TEXT = "text"
    JSON = "json"


def _switch_log(context: typer.Context, chosen: LogFormat) -> str:
    if chosen == LogFormat.JSON:
        use_json(str(context.info_name))
    return chosen.value


Config = Annotated[
    Path | None, typer.Argument(envvar="FEDTIER_CONFIG", help="A TOML file of settings.", show_default=False)
]
Overrides = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="A setting that beats the file's. Repeatable.", show_default=False),
]
Run = Annotated[Path, typer.Argument(help="The --out folder of a server or a simulation.", show_default=False)]
Live = Annotated[
    str,
    typer.Option(
        metavar="[HOST:]PORT|off",
        help="Where the run's page is served while it trains.",
        show_default="a free port on loopback",
    ),
]
# Acts before the other arguments are checked, so that their problems are logged in its format.
Logs = Annotated[
    LogFormat, typer.Option(is_eager=True, callback=_switch_log, help="Sentences, or a JSON object a line.")
]
