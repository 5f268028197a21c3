"""What a parent and a child say to each other, as MessagePack. An edge answers the server as a device answers it."""

import functools
import math
from typing import Annotated, Literal, TypeVar

import msgspec
import zstandard

from fedtier.common.aggregation.verdicts import Natural, Reason, Verdict, untimed
from fedtier.common.errors import MalformedError
from fedtier.common.storage.status import FileDigest

VERSION = 2
MAX_UNPACKED = 1 << 30  # bytes that compressed public rows or verdicts may grow to
_TIMES = [0.0, *(0.001 * 2 ** (step / 10) for step in range(255))]  # seconds by code: 1 ms to 12 h, 7% apart
RunId = Annotated[str, msgspec.Meta(pattern="^[0-9a-f]{8,32}$")]
Digest = Annotated[bytes, msgspec.Meta(max_length=16)]
RoundId = tuple[int, int]  # (server round, edge round); the server's own turns have edge round 0
T = TypeVar("T")


class Wire(msgspec.Struct, frozen=True, array_like=True, omit_defaults=True, forbid_unknown_fields=True):
    """Fields travel by position, and defaults at the end not at all."""


class Route(Wire, frozen=True):
    """The way to the model to train on. Models are known by their digests."""

    digest: Digest = b""
    base: Digest | None = None  # where the changes start
    changes: tuple[bytes, ...] = ()
    lasting: Natural = 0  # the first so many lead to the model to keep
    anchor: Digest | None = None  # that model, if it is not the one to train on


class Unused(Wire, frozen=True):
    """The parent has used no update of this child's from that turn on."""

    round_id: tuple[Natural, Natural]
    rejected: bool  # that turn's; any other came too late


class Request(Wire, frozen=True):
    run: RunId
    round_id: tuple[Natural, Natural]  # (server round, edge round)
    model: memoryview  # whole; empty for a child that holds a model on the route
    final: bool = False  # the run is over: keep this model
    setup_message: bytes | None = None  # sent once
    frozen: memoryview | None = None  # sent only to a child that lacks them
    route: Route = Route()
    unused: Unused | None = None
    file: FileDigest = ""  # with `final`: of the RUN's model file


class Reply(Wire, frozen=True):
    round_id: tuple[Natural, Natural]
    # `lacks` asks for the request again, with what `reason` names: the brief, frozen weights or model.
    kind: Literal["update", "abstained", "failed", "lacks", "stored"]
    update: memoryview | None = None
    examples: Natural = 0
    reason: Reason = ""
    verdicts: bytes | None = None  # an edge's, on its devices
    holds: Annotated[tuple[Digest, ...], msgspec.Meta(max_length=4)] = ()  # when it lacks the model
    times: bytes = b""  # a byte for each of the verdicts


def pack(value: object) -> bytes:
    return msgspec.msgpack.encode(value)


@functools.cache
def _decoder(kind: type[T]) -> msgspec.msgpack.Decoder[T]:
    return msgspec.msgpack.Decoder(kind)


def unpack(data: bytes | memoryview, kind: type[T]) -> T:
    try:
        value: T = _decoder(kind).decode(data)  # type: ignore[arg-type]
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise MalformedError(f"not a {kind.__name__.lower()}: {error!s:.200}") from None
    return value


def squeeze(data: bytes) -> bytes:
    return zstandard.compress(data, 9)


def unsqueeze(data: bytes, limit: int = MAX_UNPACKED) -> bytes:
    try:
        if not 0 <= zstandard.frame_content_size(data) <= limit:
            raise MalformedError(f"compressed data does not keep to {limit} bytes")
        return zstandard.decompress(data)
    except zstandard.ZstdError as error:
        raise MalformedError(f"compressed data is damaged: {error}") from None


def pack_verdicts(verdicts: list[Verdict]) -> bytes:
    return squeeze(pack(untimed(verdicts)))


def pack_times(verdicts: list[Verdict]) -> bytes:
    """Of fixed width and not compressed, so that the size of a message never depends on the clock."""
    return bytes(v.seconds > 0 and min(255, 1 + round(10 * math.log2(max(1, 1000 * v.seconds)))) for v in verdicts)


def unpack_verdicts(data: bytes, times: bytes = b"") -> list[Verdict]:
    verdicts = unpack(unsqueeze(data, 1 << 26), list[Verdict])
    codes = times.ljust(len(verdicts), b"\0")
    return [msgspec.structs.replace(v, seconds=_TIMES[code]) for v, code in zip(verdicts, codes, strict=False)]
