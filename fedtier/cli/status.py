"""`fedtier status`."""

import json
import time
from typing import Annotated

import typer

from fedtier.cli.options import Run


def status(run: Run, as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False) -> None:
    """Show a run's state and each node's last contact. Exits with status 1 when the run is stalled."""
    import msgspec

    from fedtier.report.status import describe, examine

    now = time.time()
    health = examine(run, now)
    # The standard library's encoder escapes all that is not ASCII, so every control character too.
    print(json.dumps(msgspec.to_builtins(health), indent=2) if as_json else describe(health, now))
    if health.stalled:
        raise typer.Exit(1)
