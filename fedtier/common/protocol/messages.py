"""What a parent and a child say to each other, as MessagePack. An edge answers the server as a device answers it."""

import functools
import math
import secrets
from collections.abc import Iterable, Mapping
from enum import StrEnum
from typing import Annotated, Any, Literal, NamedTuple, TypeVar, cast

import msgspec

from fedtier.common.aggregation.verdicts import TRAIN_LOSS, Natural, Reason, Verdict, untimed
from fedtier.common.compression.zstd import zstd
from fedtier.common.errors import MalformedError
from fedtier.common.storage.content import Content, Pieces, assembled
from fedtier.common.storage.status import FileDigest

VERSION = 2
MAX_FIELD = (1 << 32) - 1  # bytes: MessagePack gives a field's length in 32 bits
MAX_UNPACKED = 1 << 30  # bytes that compressed public rows or verdicts may grow to
_TIMES = [0.0, *(0.001 * 2 ** (step / 10) for step in range(255))]  # seconds by code: 1 ms to 12 h, 7% apart
RunId = Annotated[str, msgspec.Meta(pattern="^[0-9a-f]{8,32}$")]
Digest = Annotated[bytes, msgspec.Meta(max_length=16)]
MOST_METRICS, LONGEST_METRIC = 100, 100  # that a node may report, and the characters of a name
MetricName = Annotated[str, msgspec.Meta(max_length=LONGEST_METRIC)]
T = TypeVar("T")


class RoundId(NamedTuple):
    server: Natural
    edge: Natural = 0  # within that round of the server; 0 in the server's own rounds


class Wire(msgspec.Struct, frozen=True, array_like=True, omit_defaults=True, forbid_unknown_fields=True):
    """Fields travel by position, and defaults at the end not at all."""


class Route(Wire, frozen=True):
    """The changes that lead a child to the model that it is to train on. Models are named by their digests."""

    digest: Digest = b""
    base: Digest | None = None  # where the changes start
    changes: tuple[bytes, ...] = ()
    lasting: Natural = 0  # how many of the changes lead to the model that the child is to keep
    anchor: Digest | None = None  # that model, if it is not the one to train on


class Unused(Wire, frozen=True):
    """Tells a child that its parent has used none of its updates since `round_id`."""

    round_id: RoundId
    rejected: bool  # whether that round's update was rejected, rather than late


class Query(StrEnum):
    """A request beside training. Its reply holds sums. Only a step of a secure sum changes what a device stores."""

    DESCRIBE = "describe"  # your rows. It comes before there is a model
    SCORE = "score"  # the run's final model, and your own
    SCORE_RIVAL = "rival"  # a model to compare that with
    SECURE_SUM = "sum"  # a step of one, which follows a request for training and needs no model


class Draw(Wire, frozen=True):
    """The noise that a trusted parent will add to the answers."""

    cost: float  # as the accounting counts it
    # An edge makes a new nonce for each draw. Otherwise the server could have it add fresh noise to stored replies.
    nonce: Digest = b""


class Request(Wire, frozen=True):
    run: RunId
    round_id: RoundId
    model: memoryview  # whole; empty for a child that holds a model on the route
    final: bool = False  # the run is over: keep this model
    setup_message: bytes | None = None  # sent once
    frozen: memoryview | None = None  # sent only to a child that lacks them
    route: Route = Route()
    unused: Unused | None = None
    file: FileDigest = ""  # with `final`: of the RUN's model file
    lr_factor: Annotated[float, msgspec.Meta(ge=0, le=1)] = 1.0  # where the schedule stands
    query: Query | None = None
    question: bytes = b""  # what a query needs, apart from a model; or the terms of a secure sum
    threshold: float | None = None  # with `final`: for alarms, as the RUN's model file has it
    draw: Draw | None = None


class Lack(StrEnum):
    """The `reason` of a reply of the kind `lacks`: what the request must bring when it is sent again."""

    SETUP = "brief"
    FROZEN = "frozen"
    MODEL = "model"


class Reply(Wire, frozen=True):
    round_id: RoundId
    kind: Literal["update", "abstained", "failed", "lacks", "stored", "sums"]
    update: memoryview | None = None
    examples: Natural = 0
    reason: Reason = ""
    verdicts: bytes | None = None  # an edge's, on its devices
    holds: Annotated[tuple[Digest, ...], msgspec.Meta(max_length=4)] = ()  # when it lacks the model
    times: bytes = b""  # a byte for each of the verdicts
    train_loss: float | None = None  # apart from the other metrics, so that its name need not travel
    metrics: Annotated[dict[MetricName, float], msgspec.Meta(max_length=MOST_METRICS)] | None = None
    sums: bytes | None = None  # a query's answer, compressed; or, after training, the scores of the model received

    def with_metrics(self, metrics: Mapping[str, float]) -> "Reply":
        others = [(name[:LONGEST_METRIC], value) for name, value in metrics.items() if name != TRAIN_LOSS]
        return msgspec.structs.replace(
            self, train_loss=metrics.get(TRAIN_LOSS), metrics=dict(others[:MOST_METRICS]) or None
        )

    def all_metrics(self) -> dict[str, float]:
        return (self.metrics or {}) | ({} if self.train_loss is None else {TRAIN_LOSS: self.train_loss})


def mean_metrics(reports: Iterable[tuple[int, Mapping[str, float]]]) -> dict[str, float]:
    """From each node's number of rows and its metrics: the mean of each metric, over the nodes where it is finite."""
    sums: dict[str, tuple[float, float]] = {}
    for rows, metrics in reports:
        for name, value in metrics.items():
            if math.isfinite(value) and (name in sums or name == TRAIN_LOSS or len(sums) < MOST_METRICS):
                total, weight = sums.get(name, (0.0, 0.0))
                sums[name] = total + max(1, rows) * value, weight + max(1, rows)
    return {name: total / weight for name, (total, weight) in sums.items()}


def pack(value: object) -> bytes:
    """An object that is not of MessagePack's own types goes as its `bytes`."""
    return msgspec.msgpack.encode(value, enc_hook=lambda other: other.__bytes__())


def as_field(content: Content) -> memoryview:
    """For a field of a message that is about to be packed, where pieces stand for their bytes."""
    return cast(memoryview, content) if isinstance(content, Pieces) else memoryview(content)


def packed_content(message: Request | Reply) -> bytes | Pieces:
    """The bytes of `pack`, without a copy of the fields that are in pieces."""
    large: dict[bytes, Pieces] = {}  # by the random bytes that hold their places, in order

    def held_back(other: Any) -> bytes:
        content: bytes | Pieces = other if isinstance(other, Pieces) else other.content()
        if isinstance(content, bytes):
            return content
        large[marker := secrets.token_bytes(16)] = content
        return marker

    parts: list[Content] = []
    rest = msgspec.msgpack.encode(message, enc_hook=held_back)
    for marker, content in large.items():
        before, _, rest = rest.partition(pack(marker))
        parts += [before, b"\xc6" + len(content).to_bytes(4, "big"), content]  # MessagePack's bin 32
    return assembled([*parts, rest]) if parts else rest


def packed_size(reply: Reply) -> int:
    """What `len(pack(reply))` would give."""
    if not (size := len(reply.update or b"")):
        return len(pack(reply))
    length_bytes = 1 if size < 1 << 8 else 2 if size < 1 << 16 else 4
    return len(pack(msgspec.structs.replace(reply, update=memoryview(b"")))) - 1 + length_bytes + size


@functools.cache
def _decoder(kind: type[T]) -> msgspec.msgpack.Decoder[T]:
    return msgspec.msgpack.Decoder(kind)


def unpack(data: bytes | memoryview, kind: type[T]) -> T:
    try:
        value: T = _decoder(kind).decode(data)  # type: ignore[arg-type]
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise MalformedError(f"not a {getattr(kind, '__name__', 'question').lower()}: {error!s:.200}") from None
    return value


def squeeze(data: bytes) -> bytes:
    return zstd.compress(data, 9)


def unsqueeze(data: bytes, limit: int = MAX_UNPACKED) -> bytes:
    decompressor = zstd.ZstdDecompressor()  # for one frame: `zstd.decompress` would go on with any that follow
    try:
        if (size := zstd.get_frame_info(data).decompressed_size) is None or size > limit:
            raise MalformedError(f"compressed data does not keep to {limit} bytes")
        whole = decompressor.decompress(data, size + 1)
    except zstd.ZstdError as error:
        raise MalformedError(f"compressed data is damaged: {error}") from None
    if not decompressor.eof or decompressor.unused_data:
        raise MalformedError("compressed data is damaged: it is not one whole frame")
    return whole


def pack_verdicts(verdicts: list[Verdict]) -> bytes:
    return squeeze(pack(untimed(verdicts)))


def pack_times(verdicts: list[Verdict]) -> bytes:
    """One uncompressed byte for each verdict's time, so that a message's size never depends on the clock."""
    return bytes(v.seconds > 0 and min(255, 1 + round(10 * math.log2(max(1, 1000 * v.seconds)))) for v in verdicts)


def unpack_verdicts(data: bytes, times: bytes = b"") -> list[Verdict]:
    verdicts = unpack(unsqueeze(data, 1 << 26), list[Verdict])
    codes = times.ljust(len(verdicts), b"\0")
    return [msgspec.structs.replace(v, seconds=_TIMES[code]) for v, code in zip(verdicts, codes, strict=False)]
