"""The `fedtier` command: its subcommands, and how failures become messages and exit statuses."""

import atexit
import gc
import logging
import sys
from typing import Annotated, Any

import typer
from typer.core import TyperCommand, TyperOption

from fedtier.cli.compare import compare
from fedtier.cli.fleet import enrol, revoke
from fedtier.cli.logs import command_log
from fedtier.cli.prepare import init, sample, split
from fedtier.cli.report import report
from fedtier.cli.services import client, edge, server
from fedtier.cli.simulate import simulate
from fedtier.cli.status import status
from fedtier.cli.use import evaluate, export, predict
from fedtier.common.errors import OUT_OF_MEMORY, InputError, RunError, out_of_memory
from fedtier.common.install import SmallInstallError, lacks_heavy, need_full_install

ON_A_SMALL_INSTALL = ("client", "predict", "evaluate", "enrol", "revoke")


class _Command(TyperCommand):
    """Every option has an environment variable, such as FEDTIER_LOG_FORMAT for --log-format."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        for option in self.params:
            if isinstance(option, TyperOption):
                option.envvar = "FEDTIER_" + option.opts[0].removeprefix("--").replace("-", "_").upper()


app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
for command in (
    sample,
    init,
    simulate,
    compare,
    report,
    predict,
    evaluate,
    export,
    split,
    enrol,
    revoke,
    server,
    edge,
    client,
    status,
):
    app.command(cls=_Command)(command)


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import distributions

        installed = [*distributions(name="fedtier"), *distributions(name="fedtier-device")]  # the first is what runs
        print("fedtier", installed[0].version if installed else "(not installed)")
        raise typer.Exit


@app.callback()
def fedtier(
    context: typer.Context,
    _: Annotated[
        bool, typer.Option("--version", is_eager=True, callback=_print_version, help="Print the version and exit.")
    ] = False,
) -> None:
    """Three-tier federated learning: devices, edges and a central server."""
    if context.invoked_subcommand not in ON_A_SMALL_INSTALL:  # before its arguments are asked for
        need_full_install(f"`fedtier {context.invoked_subcommand}`")


def main() -> None:
    atexit.register(gc.freeze)  # or Python's last collections walk all of PyTorch, for a quarter of a second
    with command_log():
        try:
            app(prog_name="fedtier", windows_expand_args=False)
        except Exception as raised:
            error = RunError(OUT_OF_MEMORY) if out_of_memory(raised) else raised
            if lacks_heavy(error):
                error = SmallInstallError("this model or data")
            if not isinstance(error, InputError | RunError):
                raise
            code = 2 if isinstance(error, InputError) else 1
            logging.getLogger("fedtier").error("%s", error, extra={"exit_status": code})
            sys.exit(code)
