"""The `fedtier` command: its subcommands, and how failures become messages and exit statuses."""

import logging
import sys

import typer

from fedtier.cli.fleet import enrol, revoke
from fedtier.cli.prepare import init, split
from fedtier.cli.services import client, edge, server
from fedtier.cli.simulate import simulate
from fedtier.cli.status import status
from fedtier.cli.use import evaluate, export, predict
from fedtier.common.errors import InputError, RunError

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
for command in (init, simulate, predict, evaluate, export, split, enrol, revoke, server, edge, client, status):
    app.command()(command)


class _ToStandardError(logging.Handler):
    """Looks the stream up each time: the progress bar swaps it, to keep lines above itself."""

    def emit(self, record: logging.LogRecord) -> None:
        prefix = "warning: " if record.levelno >= logging.WARNING else ""
        print(prefix + self.format(record), file=sys.stderr)


@app.callback()
def fedtier() -> None:
    """Three-tier federated learning: devices, edges and a central server."""


def main() -> None:
    logging.getLogger("fedtier").addHandler(_ToStandardError())
    logging.getLogger("fedtier").setLevel(logging.INFO)
    logging.getLogger("flwr").addFilter(lambda record: record.levelno >= logging.WARNING)
    try:
        app(prog_name="fedtier")
    except (InputError, RunError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)
