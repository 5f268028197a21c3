"""`fedtier server`, `edge` and `client`."""

import gc
import logging
import os
import re
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from fedtier.cli.logs import name_node
from fedtier.cli.options import Config, Live, LogFormat, Logs, Overrides
from fedtier.common.errors import InputError, RunError
from fedtier.link.grpc.capacity import raise_file_limit

if TYPE_CHECKING:
    from fedtier.common.storage.status import Role
    from fedtier.link.monitoring.vitals import Vitals
    from fedtier.link.pki.credentials import Credentials

log = logging.getLogger(__name__)
STOP_AGAIN = 2.0  # seconds

Listen = Annotated[str, typer.Option(metavar="HOST:PORT", help="Where children dial in.")]
State = Annotated[Path, typer.Option(metavar="DIR", help="This node's folder, from `enrol`.")]
Stay = Annotated[bool, typer.Option("--stay", help="When the run is over, wait for the next.")]
Insecure = Annotated[bool, typer.Option("--insecure", help="No TLS: anyone can read, and pose as anyone.")]
Name = Annotated[str | None, typer.Option(help="This node's name, with --insecure.")]
Metrics = Annotated[
    str | None, typer.Option(metavar="[HOST:]PORT", help="Serve Prometheus metrics; with no HOST, on loopback.")
]


def server(
    config: Annotated[Path, typer.Argument(envvar="FEDTIER_CONFIG", help="A TOML file of settings.")],
    out: Annotated[Path, typer.Option(metavar="RUN", help="The run's folder.")],
    listen: Listen,
    fleet: Annotated[Path | None, typer.Option(metavar="FLEET", help="The folder that `enrol` made.")] = None,
    overrides: Overrides = None,
    insecure: Insecure = False,
    live: Live = "",
    metrics: Metrics = None,
    log_format: Logs = LogFormat.TEXT,
) -> None:
    """Run the central server. The same command again resumes."""
    _as_service()
    from fedtier.common.config.loading import load_settings
    from fedtier.common.config.released import resuming
    from fedtier.link.pki.enrolment import FleetFolder

    problems = _address_problems("--listen", [listen]) + _metrics_problems(metrics)
    if fleet is None and not insecure:
        problems.append("--fleet is missing. Give the folder that `fedtier enrol` made, or --insecure for no TLS.")
    try:
        settings = resuming(load_settings(config, overrides or []), out)
    except InputError as error:
        raise InputError(*problems, *error.problems) from None
    if problems:
        raise InputError(*problems)
    members = None if insecure or fleet is None else FleetFolder(fleet)

    from fedtier.report.live import live_page
    from fedtier.server.progress import describe
    from fedtier.server.service import serve_run

    page = live_page(live, shared_log=log_format == LogFormat.JSON)
    with page as show, _monitored("server", "server", metrics) as vitals:
        summary = serve_run(settings, config.parent, out, listen, members, vitals, show)
    print(describe(summary, out))
    if reason := summary.get("withheld"):
        raise RunError(f"the model was withheld, and devices keep theirs: {reason}. The run is kept in {out}.")


def edge(
    state: State,
    listen: Listen,
    server: Annotated[str, typer.Option(metavar="HOST:PORT", help="The server's address.")],
    config: Config = None,
    stay: Stay = False,
    insecure: Insecure = False,
    name: Name = None,
    metrics: Metrics = None,
    log_format: Logs = LogFormat.TEXT,
) -> None:
    """Run an edge. It needs a CONFIG only for a model, a task or a strategy of your own."""
    _as_service()
    from fedtier.common.config.loading import load_settings

    problems = _address_problems("--listen", [listen]) + _address_problems("--server", [server])
    problems += _metrics_problems(metrics)
    name, credentials = _identity(state, "edge", insecure, name, problems)
    settings = load_settings(config, check_paths=False)

    from fedtier.common.protocol.own_code import own_code
    from fedtier.edge.service import serve_edge
    from fedtier.link.membership.child import Place

    own = own_code(settings, config.parent if config else Path(), "edge")
    with _monitored(name, "edge", metrics) as vitals:
        serve_edge(Place(name, "edge", state, [server], credentials, stay), listen, own, vitals)


def client(
    state: State,
    edge: Annotated[
        list[str],
        typer.Option(
            metavar="HOST:PORT", help="Its edge, or a flat topology's server. Repeat it for others to move to."
        ),
    ],
    config: Config = None,
    data: Annotated[str | None, typer.Option(metavar="PATH", help="This device's own file, folder or glob.")] = None,
    partition: Annotated[
        int | None, typer.Option(min=0, metavar="N", help="Train on device N's share of [data].")
    ] = None,
    stay: Stay = False,
    insecure: Insecure = False,
    name: Name = None,
    metrics: Metrics = None,
    log_format: Logs = LogFormat.TEXT,
) -> None:
    """Run a device. Its --state folder ends up with the final model. It needs a CONFIG only for code of your own."""
    _as_service()
    with _without_collections():
        from fedtier.common.config.importing import names_code
        from fedtier.common.config.loading import load_settings
        from fedtier.link.membership.child import STATE_FILE, Place

    parents = list(dict.fromkeys(address.strip() for given in edge for address in given.split(",")))
    problems = _address_problems("--edge", parents) + _metrics_problems(metrics)
    absent = data is not None and not os.path.exists(data) and not re.search(r"[*?[]", data)  # noqa: PTH110
    settings = load_settings(config, check_paths=False)
    if settings.client.source and partition is not None:
        problems.append("--partition has no effect on client.source, which reads its own rows. Give --data or nothing.")
    elif (data is None) == (partition is None) and not settings.client.source:
        problems.append("the device needs its rows from one place. Give either --data PATH or --partition N.")
    # Logs rotate and disks mount late, so a missing file is an error only for a new device without --stay.
    elif absent and not stay and not os.path.exists(state / STATE_FILE):  # noqa: PTH110
        problems.append(f"--data: there is no {data}. Correct the path, or give --stay to wait for it.")
    name, credentials = _identity(state, "client", insecure, name, problems)
    if absent:
        log.warning("--data: there is no %s now. The device looks again when a run needs its rows", data)

    if not any(
        map(names_code, (settings.model.source, settings.data.task, settings.data.loader, settings.client.source))
    ):
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # a built-in model uses one, and the others would spin
    with _without_collections():
        from fedtier.client.foreign import ForeignClient
        from fedtier.client.rows import FileRows, PartitionRows
        from fedtier.client.service import serve_device
        from fedtier.common.model.saved import code_of
        from fedtier.common.protocol.own_code import own_code

    folder = config.parent if config else Path()
    own = own_code(settings, folder, "client")
    rows = FileRows(str(data), name, own) if partition is None else PartitionRows(partition, settings, own)
    source = ForeignClient(name, data, own.client) if own.client else rows
    place = Place(name, "client", state, parents, credentials, stay)
    with _monitored(name, "client", metrics) as vitals:
        serve_device(place, settings, own, source, code_of(settings.model, folder, settings.data), vitals)


@contextmanager
def _without_collections() -> Iterator[None]:
    """Pause the garbage collector during imports, which make little garbage and would take a sixth longer."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def _stop(number: int, _: object) -> None:
    """Python drops an exception that is raised inside a finaliser, so the signal is repeated until it takes effect."""
    if isinstance(sys.exception(), SystemExit) or not threading.main_thread().is_alive():
        return  # the node is stopping already
    again = threading.Timer(STOP_AGAIN, signal.raise_signal, [number])
    again.daemon = True
    again.start()
    log.info("stopping; start again to resume")
    raise SystemExit(0)


def _as_service() -> None:
    signal.signal(signal.SIGTERM, _stop)
    raise_file_limit()
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")  # idle threads would spin, and starve the node next door
    os.environ.setdefault("GRPC_DNS_RESOLVER", "native")  # which also knows names such as pi.local
    os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
    os.environ.setdefault("GRPC_VERBOSITY", "")  # Flower would set "error", which hides refused TLS handshakes


@contextmanager
def _monitored(name: str, role: "Role", metrics: str | None) -> "Iterator[Vitals]":
    from fedtier.link.monitoring.vitals import Vitals

    vitals = Vitals(name, role)
    if metrics is None:
        yield vitals
        return
    from fedtier.link.monitoring.prometheus import serving

    host, _, port = _with_host(metrics).rpartition(":")
    with serving(vitals, host, int(port)):
        log.info("metrics are at http://%s:%s/metrics", host, port)
        yield vitals


def _with_host(address: str) -> str:
    return f"127.0.0.1:{address}" if address.isdecimal() else address


def _metrics_problems(metrics: str | None) -> list[str]:
    return [] if metrics is None else _address_problems("--metrics", [_with_host(metrics)])


def _address_problems(flag: str, addresses: list[str]) -> list[str]:
    forms = {address: re.fullmatch(r"(?:\[[\w:.%]+\]|[\w.-]+):(\d{1,5})", address) for address in addresses}
    wrong = [address for address, form in forms.items() if not form or not 0 < int(form[1]) < 65536]
    return [f"{flag} {address!r} is no address. Write HOST:PORT, such as 127.0.0.1:9000." for address in wrong]


def _identity(
    state: Path, role: "Role", insecure: bool, name: str | None, problems: list[str]
) -> "tuple[str, Credentials | None]":
    """The node's name and credentials. Raises for `problems` too, so that one message has them all."""
    from fedtier.common.storage.status import NAME_PATTERN
    from fedtier.link.pki.credentials import load_credentials

    credentials = None
    if insecure:
        name = name or state.resolve().name
        if not re.match(NAME_PATTERN, name):
            problems.append(
                f"{name!r} cannot name a node. Give --name with up to 63 letters, digits, '.', '_' and '-'."
            )
    else:
        try:
            credentials = load_credentials(state, role)
        except InputError as error:
            problems += error.problems
        if credentials and name not in (None, credentials.identity.name):
            problems.append(
                f"--name {name}: under TLS a node has its certificate's name, {credentials.identity.name}. Remove it."
            )
    if name := credentials.identity.name if credentials else name:
        name_node(name, state)
    if problems:
        raise InputError(*problems)
    return str(name), credentials
