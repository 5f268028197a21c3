"""Arguments that several commands take."""

from pathlib import Path
from typing import Annotated

import typer

Config = Annotated[
    Path | None, typer.Argument(envvar="FEDTIER_CONFIG", help="A TOML file of settings.", show_default=False)
]
Overrides = Annotated[
    list[str] | None,
    typer.Option(
        "--set",
        envvar="FEDTIER_SET",
        metavar="KEY=VALUE",
        help="A setting that beats the file's. Repeatable.",
        show_default=False,
    ),
]
