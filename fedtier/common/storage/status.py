"""What a running server knows of its fleet, as it keeps it in RUN/status.json."""

from typing import Annotated, Literal

import msgspec

from fedtier.common.aggregation.verdicts import Reason

FILE = "status.json"
FORMAT = 1
WRITTEN_EVERY = 1.0  # seconds, for as long as the server lives
NAME_PATTERN = r"^[A-Za-z0-9][A-Za-z0-9._-]{0,62}\Z"

NodeName = Annotated[str, msgspec.Meta(pattern=NAME_PATTERN)]
Role = Literal["server", "edge", "client"]
FileDigest = Annotated[str, msgspec.Meta(pattern=r"^[0-9a-f]{0,16}\Z")]  # how a model file's SHA-256 begins
Moment = Annotated[float, msgspec.Meta(ge=0, le=1e11)]  # seconds since 1970


class Node(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    name: NodeName
    role: Role
    connected: bool
    last_contact: Moment
    parent: str = ""  # the edge that it last talked to; empty for the server's own children
    expires: Moment | None = None  # its certificate; None without TLS
    doubled: Moment | None = None  # when two live holders of this identity were last seen
    problem: Reason = ""  # why it is out of the rounds, or why an edge is paused
    model: FileDigest | None = None  # a device's; empty if it has none, and None if it has not said


class Status(msgspec.Struct, frozen=True):
    format: int
    written: Moment
    # waiting: for nodes to join; paused: below the quorum; finishing: delivering the final model
    state: Literal["waiting", "training", "paused", "finishing", "finished", "stopped"]
    reason: str  # for waiting, paused and stopped
    round: int  # rounds done
    rounds: int
    since: Moment  # when the present round, or the wait, began
    round_seconds: float  # mean of the rounds done; 0 before the first
    expires: Moment | None  # the server's certificate
    nodes: list[Node]  # a name can appear under two parents: after a move, or when two hold it
    model: FileDigest = ""  # the run's, once it is being delivered
    warnings: list[str] = []
