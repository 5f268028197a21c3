"""`fedtier sample`, `init` and `split`: files to try, the CONFIG for a trial, and the files for a deployment."""

from pathlib import Path
from typing import Annotated

import typer

from fedtier.cli.options import Overrides


def sample(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="Where the files go.")] = Path(),
    logs: Annotated[bool, typer.Option("--logs", help="Write sensor logs in time, with no label, instead.")] = False,
) -> None:
    """Write a made-up table to try the other commands on, and some rows to predict."""
    from fedtier.onboarding.sample import write_sample
    from fedtier.onboarding.sample_logs import write_logs

    print("wrote {} and {}".format(*(write_logs if logs else write_sample)(folder)))


def init(
    data: Annotated[str, typer.Argument(help="A file, a folder or a glob.", show_default=False)],
    label: Annotated[str, typer.Option(metavar="COLUMN", help="The column to predict.")] = "label",
    device: Annotated[str | None, typer.Option(metavar="COLUMN", help="The column naming a row's device.")] = None,
    site: Annotated[str | None, typer.Option(metavar="COLUMN", help="The column naming a device's edge.")] = None,
    time: Annotated[str | None, typer.Option(metavar="COLUMN", help="The column that orders the rows.")] = None,
    window: Annotated[str | None, typer.Option(metavar="W", help="How far to look back, as 12 or 24h.")] = None,
    horizon: Annotated[str | None, typer.Option(metavar="H", help="How far to forecast, as 1 or 6h.")] = None,
    overrides: Overrides = None,
) -> None:
    """Look at DATA, and print a commented CONFIG for it."""
    from fedtier.common.config.loading import load_settings
    from fedtier.common.config.settings import BUILT_IN
    from fedtier.onboarding.config_text import toml
    from fedtier.onboarding.init import first_config

    named: dict[str, object] = {"source": data, "label": None if data in BUILT_IN else label}
    named |= {"device": device, "site": site, "time": time}
    for name, span in (("window", window), ("horizon", horizon)):
        named[name] = int(span) if span and span.isdecimal() and len(span) < 19 else span
    given = [f"data.{name}={toml(value)}" for name, value in named.items() if value is not None]
    print(first_config(load_settings(None, [*given, *(overrides or [])])), end="")


def split(
    config: Annotated[Path, typer.Argument(envvar="FEDTIER_CONFIG", help="The trial's CONFIG.", show_default=False)],
    out: Annotated[Path, typer.Option(metavar="DIR", help="A new or empty folder.")],
    overrides: Overrides = None,
    share_rows: Annotated[
        bool,
        typer.Option(
            "--share-rows",
            help="Let rows of the devices' data become the server's public and test rows. Without it, none leaves.",
        ),
    ] = False,
) -> None:
    """Write each device's file and a CONFIG to deploy, and print the commands to run next."""
    from fedtier.common.config.loading import load_settings

    settings = load_settings(config, overrides or [])

    from fedtier.onboarding import split as splitting
    from fedtier.server.origin import origin_of

    origin = origin_of(settings, config.parent)
    settings = settings.with_values({"model": origin.architecture})
    homes = [config.parent.resolve(), *([Path(origin.code.folder)] if origin.code else [])]
    files = splitting.split(settings, origin.earlier_spec(settings), homes, out, share_rows)
    print("\n".join(splitting.next_steps(settings, files, out)))
