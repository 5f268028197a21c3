"""What a parent and a child say to each other, as MessagePack. An edge answers the server as a device answers it."""

import functools
from typing import Annotated, Literal, TypeVar

import msgspec
import zstandard

from fedtier.common.errors import MalformedError
from fedtier.common.verdicts import Natural, Reason, Verdict

VERSION = 1
MAX_UNPACKED = 1 << 30  # bytes that compressed public rows or verdicts may grow to
RunId = Annotated[str, msgspec.Meta(pattern="^[0-9a-f]{8,32}$")]
T = TypeVar("T")


class Wire(msgspec.Struct, frozen=True, array_like=True, omit_defaults=True, forbid_unknown_fields=True):
    """Fields travel by position, and defaults at the end not at all."""


class Request(Wire, frozen=True):
    run: RunId
    turn: tuple[Natural, Natural]  # (server round, edge round)
    model: memoryview
    final: bool = False  # the run is over: keep this model
    brief: bytes | None = None  # sent once
    frozen: memoryview | None = None  # sent only to a child that lacks them


class Reply(Wire, frozen=True):
    turn: tuple[Natural, Natural]
    # `lacks` asks for the request again, with what `reason` names: the brief or the frozen weights.
    kind: Literal["update", "abstained", "failed", "lacks", "stored"]
    update: memoryview | None = None
    examples: Natural = 0
    reason: Reason = ""
    verdicts: bytes | None = None  # an edge's, on its devices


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
    return squeeze(pack(verdicts))


def unpack_verdicts(data: bytes) -> list[Verdict]:
    return unpack(unsqueeze(data, 1 << 26), list[Verdict])
