"""A parent's state for one child, kept across connections: the open request, the partial reply and rate limits."""

import logging
import math
import time
from dataclasses import dataclass, field

import grpc
import msgspec

from fedtier.common.errors import MalformedError
from fedtier.common.protocol.messages import unpack, unsqueeze
from fedtier.common.storage.status import Node, Role
from fedtier.link.grpc.connection import Assembly, Connection, Payload
from fedtier.link.grpc.frames import Beat, Chunk, Final, Frame, Holds, Report, Start
from fedtier.link.pki.credentials import Identity

log = logging.getLogger(__name__)
MAX_REPORT = 1 << 24  # bytes, unpacked: 50,000 devices and more


class HangUpError(Exception):
    """Ends a connection, with a reason for both sides' logs."""

    def __init__(self, reason: str, code: grpc.StatusCode = grpc.StatusCode.PERMISSION_DENIED) -> None:
        super().__init__(reason)
        self.code = code


class RateLimit:
    """A token bucket."""

    def __init__(self, what: str, per_second: float, burst: float) -> None:
        self._what, self._rate, self._burst = what, per_second, burst
        self._left, self._at = burst, time.monotonic()

    def spend(self, tokens: float = 1) -> None:
        now = time.monotonic()
        self._left, self._at = min(self._burst, self._left + (now - self._at) * self._rate), now
        if self._left < tokens:
            raise HangUpError(f"more than {self._rate:g} {self._what} a second", grpc.StatusCode.RESOURCE_EXHAUSTED)
        self._left -= tokens


@dataclass
class Peer:
    """Written on the network loop; the main thread only reads."""

    name: str
    role: Role
    identity: Identity | None = None
    instance: bytes = b""
    connection: Connection | None = None
    left: float = field(default_factory=time.monotonic)  # when its last connection ended
    heard: float = -math.inf  # on that connection, by the same clock
    doubled: float | None = None  # when a second process last claimed its name
    holds: Final | None = None
    model: str | None = None  # the digest of a device's file
    report: Report | None = None
    devices: list[Node] = field(default_factory=list)  # as reported, by our clock
    request: Payload | None = None  # awaiting its reply
    busy: bool = False  # it was sent a request on this connection, whose reply may no longer be awaited
    assembly: Assembly = field(default_factory=Assembly)
    connection_rate: RateLimit = field(default_factory=lambda: RateLimit("connections", 1, 30))
    frame_rate: RateLimit = field(default_factory=lambda: RateLimit("unasked frames", 20, 200))

    def ask(self) -> None:
        """Send the request, if there is one and a connection to send it on."""
        if self.connection and self.request:
            self.frame_rate.spend(-2)  # for the start of its reply, and a heartbeat
            self.busy = self.connection.engaged = True
            self.connection.send(self.request)

    def drop_stale_reply(self) -> None:
        """The part that a lost child has sent may be as large as the model, and the child may never come back."""
        if not self.connection and not (self.request and self.request.digest == self.assembly.answers):
            self.assembly = Assembly()

    def take(self, frame: Frame, limit: int) -> Payload | None:
        """The awaited reply, when `frame` completes it."""
        if isinstance(frame, Chunk):
            reply = self.assembly.add(frame)
            if (
                self.connection
                and not self.assembly.unfinished
                and (not self.request or (reply and reply.answers == self.request.digest))
            ):
                awaited = reply if self.request else None  # nobody would ever pull a late one
                self.request, self.busy, self.connection.engaged = None, False, False
                return awaited
            return None
        self.frame_rate.spend()
        if isinstance(frame, Start):
            wanted = self.request is not None and frame.answers == self.request.digest
            self.assembly.start(frame, limit, wanted=wanted)
            if not wanted:
                log.warning("refused a reply from %s: it is a second one, a late one, or for another round", self.name)
        elif isinstance(frame, Holds):
            self.holds, self.model = frame.final, frame.model
        elif isinstance(frame, Report) and self.role == "edge":
            now, told = time.time(), unpack(unsqueeze(frame.nodes, MAX_REPORT), list[Node])
            self.devices = [
                msgspec.structs.replace(n, role="client", last_contact=max(0, now - n.last_contact), parent=self.name)
                for n in told
            ]
            self.report = frame
        elif not isinstance(frame, Beat):
            raise MalformedError(f"a {type(frame).__name__} frame has no place here")
        return None

    @property
    def last_contact(self) -> float:
        """In seconds since 1970."""
        connection = self.connection
        return max(0, time.time() - time.monotonic() + (connection.heard if connection else self.heard))

    def node(self, problem: str) -> Node:
        connection = self.connection
        paused = self.report.paused if connection and self.report else ""
        expires = self.identity.expires if self.identity else None
        problem, connected = paused or problem, connection is not None
        return Node(self.name, self.role, connected, self.last_contact, "", expires, self.doubled, problem, self.model)
