"""One end of a connection: it sends and receives frames and chunked messages, and watches the heartbeats.

gRPC's own keep-alive has one fixed interval. Ours is short while something is awaited, so that a dead connection
shows in seconds, and long otherwise, so that an idle one costs little.
"""

import asyncio
import functools
import hashlib
import math
import threading
import time
from collections import deque
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Self, TypeVar

import msgspec

from fedtier.common.errors import MalformedError
from fedtier.common.protocol.messages import pack
from fedtier.common.storage.content import Content, Pieces, blocks_of, hashed
from fedtier.common.storage.spill import ALIGNMENT, Spool
from fedtier.link.grpc.frames import CHUNK, MAX_FRAME, SLOWEST_BEAT, Beat, Chunk, Frame, Part, Start

QUICKEST_BEAT = 3.0  # seconds
ENGAGED_BEAT = 10.0  # the slowest while a request is being worked on
GRACE = 9.0  # how late a promised frame may be: three retransmissions at a second of latency
OPTIONS = [("grpc.max_receive_message_length", MAX_FRAME), ("grpc.http2.max_pings_without_data", 0)]
T = TypeVar("T")
_decoder: msgspec.msgpack.Decoder[Frame] = msgspec.msgpack.Decoder(Frame)


@functools.cache
def network_loop() -> asyncio.AbstractEventLoop:
    """All connections of a process live on one thread, so that heartbeats go on while the main thread trains."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="fedtier-network", daemon=True).start()
    return loop


def on_network_loop(work: Coroutine[Any, Any, T]) -> T:
    return asyncio.run_coroutine_threadsafe(work, network_loop()).result()


def parse(data: bytes) -> Frame:
    try:
        return _decoder.decode(data)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise MalformedError(f"a garbled frame: {error!s:.200}") from None


@dataclass(frozen=True)
class Payload:
    """A request or a reply."""

    digest: bytes
    body: Content
    answers: bytes = b""

    @classmethod
    def of(cls, body: Content, answers: bytes = b"") -> Self:
        return cls(hashed(body, hashlib.sha256())[:8], body, answers)

    def frames(self, offset: int) -> Iterator[Frame]:
        aligned = self.body.bulk_offset % ALIGNMENT if isinstance(self.body, Pieces) else 0
        yield Start(self.digest, len(self.body), offset, self.answers, aligned)
        yield from map(Chunk, blocks_of(self.body, CHUNK, offset))


class Assembly:
    """A message on its way in. It outlives the connection, and takes room only as its chunks arrive."""

    def __init__(self) -> None:
        self._start, self._size = Start(b"", 0), 0
        self._body: Spool | None = None  # None: the chunks are not wanted

    @property
    def has(self) -> Part | None:
        return Part(self._start.digest, self._size) if self._body and self._size else None

    @property
    def answers(self) -> bytes:
        return self._start.answers

    @property
    def unfinished(self) -> bool:
        return self._size < self._start.size

    def start(self, start: Start, limit: int, *, wanted: bool = True) -> None:
        if not start.offset < start.size <= limit:
            raise MalformedError(f"a message of {start.size} bytes, where the limit is {limit}")
        if not wanted:
            self._body = None
        elif not start.offset:
            self._body = Spool(start.size, start.aligned)
        elif self.has != Part(start.digest, start.offset):
            raise MalformedError("the rest of a message whose beginning never came")
        self._start, self._size = start, start.offset

    def add(self, chunk: Chunk) -> Payload | None:
        """The message, with its last chunk."""
        if not self.unfinished or len(chunk.data) != min(CHUNK, self._start.size - self._size):
            raise MalformedError(f"a chunk of {len(chunk.data)} bytes that is cut short or belongs to no message")
        self._size += len(chunk.data)
        if self._body is None:
            return None
        self._body.write(chunk.data)
        if self.unfinished:
            return None
        body, self._body = self._body, None
        return Payload(self._start.digest, body.content(), self._start.answers)


@dataclass
class Traffic:
    """Bytes of frames, over any number of connections."""

    sent: int = 0
    received: int = 0


class Connection:
    """Lives on the network loop. `read` gives something other than bytes when the other end has hung up."""

    def __init__(
        self,
        read: Callable[[], Awaitable[object]],
        write: Callable[[bytes], Awaitable[None]],
        has: Part | None,
        traffic: Traffic,
    ) -> None:
        self._read, self._write, self._received_part, self._traffic = read, write, has, traffic
        self._frames: deque[Frame] = deque()
        self._message: Iterator[Frame] = iter(())
        self._wake, self._drained = asyncio.Event(), asyncio.Event()
        self._ended: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self.heard = self._used = time.monotonic()
        self._read_due = self._write_due = self.heard + QUICKEST_BEAT
        self._alarm = asyncio.get_running_loop().call_later(QUICKEST_BEAT + GRACE, self._check)
        self.engaged = False

    def post(self, frame: Frame) -> None:
        """Send a frame, ahead of any chunks."""
        self._frames.append(frame)
        self._wake_writer()

    def send(self, payload: Payload) -> None:
        """Send a message, in place of one in progress."""
        part, self._received_part = self._received_part, None
        resumed = part and part.digest == payload.digest and part.size < len(payload.body)
        self._message = payload.frames(part.size if part and resumed else 0)
        self._expect_soon()
        self._wake_writer()

    def probe(self) -> None:
        """Ask the other end for a heartbeat now. Without one, the connection times out."""
        self.post(Beat(QUICKEST_BEAT, echo=True))
        self._expect_soon()

    def end(self, error: Exception) -> None:
        """Make `run` raise."""
        if not self._ended.done():
            self._ended.set_exception(error)

    async def drained(self) -> None:
        waits: list[asyncio.Future[Any]] = [asyncio.create_task(self._drained.wait()), self._ended]
        await asyncio.wait(waits, timeout=GRACE, return_when="FIRST_COMPLETED")
        waits[0].cancel()

    async def run(self, handle: Callable[[Frame], None]) -> None:
        """Run until the other end hangs up. Raises TimeoutError if it falls silent, and what `handle` raises."""
        tasks = [asyncio.create_task(self._reading(handle)), asyncio.create_task(self._writing()), self._ended]
        try:
            done, _ = await asyncio.wait(tasks, return_when="FIRST_COMPLETED")
            errors = [task.exception() for task in tasks if task in done]
            if errors[0]:
                raise errors[0]
        finally:
            self._alarm.cancel()
            for task in tasks:
                task.cancel()

    async def _reading(self, handle: Callable[[Frame], None]) -> None:
        while isinstance(data := await self._read(), bytes):
            self._traffic.received += len(data)
            frame, self.heard = parse(data), time.monotonic()
            self._read_due = self.heard + (frame.next if isinstance(frame, Beat) else QUICKEST_BEAT)
            if isinstance(frame, Start | Chunk):
                self._used = self.heard
            if (isinstance(frame, Start) and self._write_due > self.heard + QUICKEST_BEAT) or (
                isinstance(frame, Beat) and frame.echo
            ):
                self._write_due = self.heard
                self._wake.set()
            if self._alarm.when() > self._read_due + GRACE:
                self._set_alarm()
            handle(frame)

    async def _writing(self) -> None:
        while True:
            now = time.monotonic()
            frame = self._frames.popleft() if self._frames else next(self._message, None)
            if isinstance(frame, Start | Chunk):
                self._used = now
            elif frame is None and now >= self._write_due:
                # The longer nothing has happened, the longer the pause.
                frame = Beat(
                    min(max(QUICKEST_BEAT, (now - self._used) / 4), ENGAGED_BEAT if self.engaged else SLOWEST_BEAT)
                )
            if frame is None:
                self._drained.set()
                self._wake.clear()
                with suppress(TimeoutError):
                    async with asyncio.timeout_at(self._write_due):
                        await self._wake.wait()
                continue
            self._write_due = now + (frame.next if isinstance(frame, Beat) else QUICKEST_BEAT)
            try:
                await self._write(data := pack(frame))
                self._traffic.sent += len(data)
            except Exception:  # gRPC raises many types for a closed stream; the reader learns why it closed
                await asyncio.sleep(math.inf)

    def _wake_writer(self) -> None:
        self._drained.clear()
        self._wake.set()

    def _expect_soon(self) -> None:
        self._read_due = min(self._read_due, time.monotonic() + QUICKEST_BEAT)
        self._set_alarm()

    def _set_alarm(self) -> None:
        self._alarm.cancel()
        self._alarm = asyncio.get_running_loop().call_at(self._read_due + GRACE, self._check)

    def _check(self) -> None:
        now = time.monotonic()
        if now - self._alarm.when() > 1:  # this process was stalled, so let it read what came meanwhile
            self._read_due = max(self._read_due, now)
        if now < self._read_due + GRACE:
            self._set_alarm()
        else:
            self.end(TimeoutError(f"silent for {now - self.heard:.0f} s"))
