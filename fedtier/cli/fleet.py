"""`fedtier enrol` and `fedtier revoke`."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

FleetPath = Annotated[
    Path, typer.Argument(help="The folder with the fleet's signing key and revocations.", show_default=False)
]


class NodeRole(StrEnum):
    EDGE = "edge"
    CLIENT = "client"


def enrol(
    fleet: FleetPath,
    names: Annotated[list[str] | None, typer.Argument(metavar="NAME...", show_default=False)] = None,
    role: Annotated[NodeRole | None, typer.Option(help="What the named nodes are.")] = None,
    out: Annotated[Path | None, typer.Option(metavar="DIR", help="DIR/NAME becomes that node's --state.")] = None,
    host: Annotated[
        list[str] | None, typer.Option(metavar="ADDRESS", help="A name or IP that reaches the edge. Repeatable.")
    ] = None,
    server_host: Annotated[
        list[str] | None,
        typer.Option(
            metavar="ADDRESS",
            help="A name or IP that reaches the server; a new one renews its certificate. Repeatable. Needs no NAME.",
        ),
    ] = None,
    renew: Annotated[
        bool, typer.Option("--renew", help="Give enrolled nodes new keys. They keep their hosts and state.")
    ] = False,
    renew_server: Annotated[
        bool, typer.Option("--renew-server", help="Give the server a new key. Needs no NAME.")
    ] = False,
    days: Annotated[int | None, typer.Option(help="How long new certificates last.", show_default="5 years")] = None,
    signing_key: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE", help="Keep the signing key there, and not in FLEET, as secure sums require. Needs no NAME."
        ),
    ] = None,
) -> None:
    """Give nodes their keys and certificates. The first enrol makes FLEET, with the server's."""
    from fedtier.link.pki import enrolment as fleets

    asked = fleets.Enrolment(
        names=names or (),
        role=role.value if role else None,
        out=out,
        hosts=host or (),
        server_hosts=server_host or (),
        renew=renew,
        renew_server=renew_server,
        days=fleets.DAYS if days is None else days,
        signing_key=signing_key,
    )
    server, *nodes = fleets.enrol(fleet, asked)
    if server.result == "enrolled":
        print(f"made the fleet {fleet}; keep it private, and back it up")
    elif server.result == "renewed":
        print("server: renewed; a running server needs a restart to use it")
    elif server_host:
        print("server: already enrolled for those hosts, nothing changed")
    if signing_key and (server.result == "enrolled" or not nodes):
        print(f"the signing key is in {signing_key}; keep it from the server and the edges, and back it up")
    for node in nodes:
        if node.result == "unchanged":
            advice = f"; {node.remark}, and --renew gives it a new key" if node.remark else ""
            print(f"{node.name}: already enrolled, nothing changed{advice}")
        else:
            print(f"{node.name}: {node.result} in {node.folder}")


def revoke(fleet: FleetPath, name: Annotated[str, typer.Argument(help="An edge or a device.")]) -> None:
    """Shut a node out, also of a run under way. `enrol --renew` lets its name back in with a new key."""
    from fedtier.link.pki.enrolment import FleetFolder

    print(f"{name}: revoked" if FleetFolder(fleet).revoke(name) else f"{name}: already revoked, nothing changed")
