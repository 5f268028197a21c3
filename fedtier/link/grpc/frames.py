"""What travels on the gRPC stream between a child and its parent: small MessagePack frames, and messages in chunks."""

from typing import Annotated

import msgspec

from fedtier.common.aggregation.verdicts import Natural, Reason
from fedtier.common.protocol.messages import VERSION, RunId, Wire
from fedtier.common.storage.spill import ALIGNMENT
from fedtier.common.storage.status import FileDigest, Moment, NodeName, Role

SERVICE = "/fedtier.Link/"
METHOD = f"{SERVICE}V{VERSION}"
CHUNK = 1 << 15  # small enough to arrive between two heartbeats at 32 kbit/s
MAX_FRAME = 1 << 20  # gRPC refuses more from its length prefix; only an edge's report and a notice come near it
MAX_MESSAGE = 1 << 34  # a request may hold the model, its frozen weights, changes and public rows together
SLOWEST_BEAT = 240.0  # seconds; NAT gateways forget a silent connection after five minutes or more

Token = Annotated[bytes, msgspec.Meta(max_length=16)]


class Final(Wire, frozen=True):
    """How a run has ended. The first release stored only the first two fields."""

    run: RunId
    rounds: Natural
    file: FileDigest = ""  # of its model
    withheld: bool = False  # there is no model to deliver, and devices keep theirs


class Part(Wire, frozen=True):
    """How much of a message has arrived, so that a new connection can go on from there."""

    digest: Token
    size: Natural


class Hello(Wire, frozen=True, tag=0):
    """A child's first frame."""

    name: NodeName
    role: Role
    instance: Token  # random for each process, to tell a reconnection from a second process with the same name
    holds: Final | None = None
    has: Part | None = None


class Welcome(Wire, frozen=True, tag=1):
    """A parent's first frame."""

    has: Part | None = None


class Beat(Wire, frozen=True, tag=2):
    next: Annotated[float, msgspec.Meta(ge=0, le=SLOWEST_BEAT)]  # seconds until the sender's next frame, at most
    echo: bool = False  # answer at once


class Start(Wire, frozen=True, tag=3):
    """Chunks of a request or a reply follow, from `offset`. A message in progress is given up."""

    digest: Token
    size: Natural
    offset: Natural = 0
    answers: Token = b""  # a reply names its request
    # Where a large message's weights begin, modulo ALIGNMENT. If that is wrong, the receiver has to copy them.
    aligned: Annotated[int, msgspec.Meta(ge=0, lt=ALIGNMENT)] = 0


class Chunk(Wire, frozen=True, tag=4):
    data: memoryview


class Notice(Wire, frozen=True, tag=5):
    """The state of the run. A parent sends it when a child connects, and whenever it changes."""

    run: RunId
    ended: Final | None  # None while it goes on
    deadline: Annotated[float, msgspec.Meta(gt=0, le=1e9)] | None  # of the devices' rounds
    quorum: Annotated[float, msgspec.Meta(gt=0, le=1)]
    revoked: tuple[str, ...] = ()  # serial numbers; for edges
    issued: Moment = 0.0  # when the server was started, which tells a rollback from an edge that is out of date


class Holds(Wire, frozen=True, tag=6):
    """What a child has stored. It sends this when it connects, and whenever it changes."""

    final: Final | None
    model: FileDigest | None = None  # of a device's model file, which may be of an earlier run; empty without one


class Report(Wire, frozen=True, tag=7):
    """What an edge tells the server about its devices."""

    run: RunId
    roster: Natural  # how many it has checkpointed
    paused: Reason
    nodes: bytes  # list[Node], compressed, with `last_contact` as an age: clocks may differ
    delivered: Final | None = None  # what it has passed on to every device that is connected


class Goodbye(Wire, frozen=True, tag=8):
    """The child is about to hang up. Without this, gRPC can show a stream that broke just as one that was closed."""


Frame = Hello | Welcome | Beat | Start | Chunk | Notice | Holds | Report | Goodbye
