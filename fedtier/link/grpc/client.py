"""A child's connection to its parent: dialled again whenever it drops, for as long as the child lives."""

import asyncio
import logging
import random
import secrets
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Self

import grpc

from fedtier.common.errors import InputError, MalformedError
from fedtier.common.protocol.messages import pack
from fedtier.common.storage.content import Content
from fedtier.common.storage.status import Role
from fedtier.link.grpc.causes import CLOSED, cause_of
from fedtier.link.grpc.connection import (
    GRACE,
    OPTIONS,
    Assembly,
    Connection,
    Payload,
    Traffic,
    network_loop,
    on_network_loop,
    parse,
)
from fedtier.link.grpc.frames import (
    MAX_MESSAGE,
    METHOD,
    Beat,
    Chunk,
    Final,
    Frame,
    Goodbye,
    Hello,
    Holds,
    Notice,
    Report,
    Start,
    Welcome,
)
from fedtier.link.grpc.proxy import is_local, proxy_hint
from fedtier.link.pki.credentials import Credentials, clock_problem, silent_refusal

log = logging.getLogger(__name__)
PATIENCE = 30.0  # seconds that a node may be down before it is given up, unless a deadline is set
STOPPING = 3.0  # seconds for the goodbye after a signal; Docker kills after 10
_OPTIONS = [*OPTIONS, ("grpc.use_local_subchannel_pool", 1)]  # each attempt dials; the pauses between are ours
_PERMANENT = (grpc.StatusCode.PERMISSION_DENIED, grpc.StatusCode.UNIMPLEMENTED)


class LinkClient:
    """Holds the newest request for the main thread, and the reply to it until the parent has it."""

    def __init__(
        self, name: str, role: Role, parents: Sequence[str], credentials: Credentials | None, changed: threading.Event
    ) -> None:
        self._name, self._role, self._parents = name, role, parents
        self._credentials, self._changed = credentials, changed
        self.parent = parents[0]
        self.notice: Notice | None = None  # the last, also when the parent has gone since
        self.notice_from = ""
        self.request: Payload | None = None  # until it is replied to
        self.holds: Final | None = None
        self.model: str | None = None  # the digest of a device's file
        self.traffic, self.connections = Traffic(), 0
        self._instance, self._assembly = secrets.token_bytes(8), Assembly()
        self._connection: Connection | None = None
        self._left = time.monotonic()
        self._report: Report | None = None
        self._request_is_current = False  # whether `request` came on the present connection
        self._last_logged, self._leaving = "", False

    def __enter__(self) -> Self:
        self._dialling = asyncio.run_coroutine_threadsafe(self._keep_dialling(), network_loop())
        self._dialling.add_done_callback(lambda _: self._changed.set())
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        stopped = kind in (SystemExit, KeyboardInterrupt)
        on_network_loop(self._hang_up(STOPPING if stopped else 2 * GRACE if kind in (None, InputError) else 0))

    # On the main thread.

    def check(self) -> None:
        """Raise if the parent has refused this node for good."""
        if self._dialling.done():
            self._dialling.result()

    @property
    def away(self) -> float:
        """Seconds since there was a connection."""
        return 0.0 if self._connection else time.monotonic() - self._left

    def reply(self, request: Payload, body: Content) -> None:
        on_network_loop(self._reply(request, Payload.of(body, request.digest)))

    def tell(self, frame: Holds | Report) -> None:
        """Send a frame to the parent now, and again on every later connection."""
        if isinstance(frame, Holds):
            self.holds, self.model = frame.final, frame.model
        else:
            self._report = frame
        network_loop().call_soon_threadsafe(lambda: self._connection.post(frame) if self._connection else None)

    # On the network loop.

    async def _reply(self, request: Payload, reply: Payload) -> None:
        if self.request is request:
            self.request = None
            # Without a connection the reply is dropped: a parent that still wants it asks again.
            if self._connection and self._request_is_current:
                self._connection.send(reply)
                self._connection.engaged = False

    async def _hang_up(self, seconds: float) -> None:
        """Say goodbye, within `seconds`."""
        self._leaving = True
        if seconds and (connection := self._connection):
            connection.post(Goodbye())
            with suppress(grpc.RpcError, asyncio.InvalidStateError, TimeoutError):
                async with asyncio.timeout(seconds):
                    await connection.drained()
                    await self._close()
        self._dialling.cancel()

    async def _keep_dialling(self) -> None:
        since = time.monotonic()  # when attempts to reach the present parent began to fail
        while True:
            began = time.monotonic()
            try:
                await self._run_connection()
                problem = "it hung up"
            except grpc.aio.AioRpcError as error:
                problem = ascii(error.details())[1:-1][:500]
                if error.code() in _PERMANENT:
                    raise InputError(f"{self.parent} refused {self._name}: {problem}.") from None
            except (TimeoutError, MalformedError, asyncio.InvalidStateError) as error:
                problem = str(error) or "no answer"
            since = max(since, self._left)
            self._log_problem(problem, welcomed=self._left > began)
            waited = time.monotonic() - since
            if len(self._parents) > 1 and waited > ((self.notice and self.notice.deadline) or PATIENCE):
                self.parent = self._parents[(self._parents.index(self.parent) + 1) % len(self._parents)]
                since, waited = time.monotonic(), 0
                log.warning("moving to %s", self.parent, extra={"parent": self.parent})
            # Retry at once after a good connection, then back off. Jitter keeps a fleet from dialling all at once.
            pause = 0.2 if self._left - began > 2 else min(max(1.0, waited / 10), PATIENCE)
            await asyncio.sleep(pause * random.SystemRandom().uniform(0.5, 1))

    def _log_problem(self, problem: str, welcomed: bool) -> None:
        """Log why there is no connection, once for each new kind of problem."""
        clock = self._credentials and clock_problem(self._credentials.identity, time.time())
        if clock:
            kind, problem = "clock", clock
        elif self._credentials and not welcomed and CLOSED.search(problem):
            kind, problem = "closed", silent_refusal(self._credentials.identity, time.time())
        else:
            problem = cause_of(problem, welcomed=welcomed)
            kind = problem[:160]
        if kind != self._last_logged and not self._leaving and not (self.notice and self.notice.ended):
            self._last_logged, problem = kind, problem + ("" if welcomed else proxy_hint(self.parent))
            log.warning("no connection to %s, trying again: %s", self.parent, problem, extra={"parent": self.parent})

    def _channel(self) -> grpc.aio.Channel:
        options = [*_OPTIONS, ("grpc.enable_http_proxy", int(not is_local(self.parent)))]
        if own := self._credentials:
            return grpc.aio.secure_channel(
                self.parent, grpc.ssl_channel_credentials(own.parents, own.key, own.certificate), options
            )
        return grpc.aio.insecure_channel(self.parent, options)

    async def _run_connection(self) -> None:
        async with self._channel() as channel:
            call: grpc.aio.StreamStreamCall[bytes, bytes] = channel.stream_stream(METHOD)()
            async with asyncio.timeout(4 * GRACE):
                with suppress(asyncio.InvalidStateError, grpc.aio.AioRpcError):  # refused already: reading says why
                    await call.write(
                        pack(Hello(self._name, self._role, self._instance, self.holds, self._assembly.has))
                    )
                data = await call.read()
            welcome = parse(data) if isinstance(data, bytes) else None
            if not isinstance(welcome, Welcome):
                raise MalformedError("it did not begin with a welcome")

            async def close() -> None:
                await call.done_writing()
                await call.code()

            self._close = close
            connection = self._connection = Connection(call.read, call.write, welcome.has, self.traffic)
            self.connections += 1
            self._request_is_current, self._last_logged = False, ""
            log.info("connected to %s", self.parent, extra={"parent": self.parent})
            for frame in (Holds(self.holds, self.model), self._report):
                if frame:
                    connection.post(frame)
            try:
                await connection.run(self._handler(connection))
            finally:
                self._connection, self._left = None, time.monotonic()

    def _handler(self, connection: Connection) -> Callable[[Frame], None]:
        def handle(frame: Frame) -> None:
            if isinstance(frame, Start):
                self._assembly.start(frame, MAX_MESSAGE)
                connection.engaged = True
            elif isinstance(frame, Chunk):
                if request := self._assembly.add(frame):
                    if self.request is None or self.request.digest != request.digest:
                        self.request = request
                    # The reply to an earlier request may have cleared `engaged` while this one was arriving.
                    self._request_is_current = connection.engaged = True
                    self._changed.set()
            elif isinstance(frame, Notice):
                self.notice_from, self.notice = self.parent, frame
                self._changed.set()
            elif not isinstance(frame, Beat):
                raise MalformedError(f"a {type(frame).__name__} frame has no place here")

        return handle
