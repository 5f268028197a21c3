"""Flower's Grid over gRPC. Children dial in, so they can sit behind NAT."""

import asyncio
import logging
import threading
import time
from collections.abc import Iterable
from typing import Any, Self

import grpc
from flwr.app import Message

from fedtier.common.errors import InputError, MalformedError
from fedtier.common.protocol.messages import VERSION
from fedtier.common.storage.status import Role
from fedtier.link.flower.messages import ThinGrid, answer, content_in, node_id
from fedtier.link.grpc.capacity import MAX_CHILDREN, Capacity, raise_file_limit
from fedtier.link.grpc.connection import (
    GRACE,
    OPTIONS,
    QUICKEST_BEAT,
    Connection,
    Payload,
    Traffic,
    network_loop,
    on_network_loop,
    parse,
)
from fedtier.link.grpc.frames import MAX_FRAME, METHOD, SERVICE, Frame, Goodbye, Hello, Notice, Welcome
from fedtier.link.grpc.peer import HangUpError, Peer
from fedtier.link.pki.credentials import Credentials, Identity, identify

log = logging.getLogger(__name__)
Call = grpc.aio.ServicerContext[bytes, bytes]
# gRPC does not say which of these causes it was.
_BROKEN = f"it was killed, its link broke, or, rarely, it sent a frame above {MAX_FRAME} bytes"
_OPTIONS = [
    *OPTIONS,
    ("grpc.so_reuseport", 0),  # or a second process could take half of the children
    ("grpc.max_concurrent_streams", 2),
    ("grpc.max_connection_idle_ms", 60_000),  # with no stream
    ("grpc.server.max_pending_requests", MAX_CHILDREN),  # a whole fleet may reconnect at once
    ("grpc.server.max_pending_requests_hard_limit", MAX_CHILDREN),
]


class LinkServer(ThinGrid, grpc.GenericRpcHandler):
    """A request waits for its child, connected or not, until it is answered or withdrawn."""

    def __init__(
        self,
        listen: str,
        credentials: Credentials | None,
        role: Role,
        changed: threading.Event,
        revoked: frozenset[str] = frozenset(),
    ) -> None:
        """Takes children of one `role`. `changed` is set whenever one of them does something."""
        super().__init__()
        self._listen, self._credentials, self._role, self.revoked = listen, credentials, role, revoked
        self.changed, self.traffic = changed, Traffic()
        self.peers: dict[str, Peer] = {}
        self.reply_limit = 1 << 12  # bytes; raised once the model is known
        self._names: dict[int, str] = {}
        self._asked: dict[str, tuple[Message, bytes]] = {}  # by name, which serves as the message's id
        self._arrived: dict[str, Payload] = {}
        self._notice: Notice | None = None
        self._capacity, self._connected = Capacity.of(raise_file_limit()), 0

    def __enter__(self) -> Self:
        on_network_loop(self._start())
        return self

    def __exit__(self, *_: object) -> None:
        on_network_loop(self._stop())

    # On the main thread.

    def get_node_ids(self) -> list[int]:
        return [node_id(name) for name, peer in self.peers.copy().items() if peer.connection]

    def expect(self, name: str) -> Peer:
        """The `Peer` of a child, which need not have connected yet."""
        if name not in self.peers:
            self._names[node_id(name)] = name
        return self.peers.get(name) or self.peers.setdefault(name, Peer(name, self._role))

    def push_messages(self, messages: Iterable[Message]) -> list[str]:
        payloads: dict[int, Payload] = {}  # most children are sent the very same bytes
        requests: dict[str, Payload | None] = {}
        for message in messages:
            name, body = self._names[message.metadata.dst_node_id], content_in(message)
            if id(body) not in payloads:
                payloads[id(body)] = Payload.of(body)
            requests[name], self._asked[name] = payloads[id(body)], (message, payloads[id(body)].digest)
        if requests:
            network_loop().call_soon_threadsafe(self._set_requests, requests)
        return list(requests)

    def pull_messages(self, message_ids: Iterable[str]) -> list[Message]:
        replies = []
        for name in self._arrived.copy().keys() & message_ids:
            payload = self._arrived.pop(name, None)
            if payload and name in self._asked and payload.answers == self._asked[name][1]:
                replies.append(answer(self._asked.pop(name)[0], payload.body))
        return replies

    def withdraw(self) -> None:
        """Stop waiting for every reply that has not been pulled."""
        network_loop().call_soon_threadsafe(self._set_requests, dict.fromkeys(self._asked))
        self._asked = {}

    def send_and_receive(self, messages: Iterable[Message], *, timeout: float | None = None) -> list[Message]:
        ids, began = set(self.push_messages(messages)), time.monotonic()
        replies: list[Message] = []
        while len(replies) < len(ids) and (timeout is None or time.monotonic() - began < timeout):
            self.changed.wait(0.1)
            self.changed.clear()
            replies += self.pull_messages(ids)
        self.withdraw()
        return replies

    def announce(self, notice: Notice) -> None:
        """Tell every child, now and when it connects."""
        network_loop().call_soon_threadsafe(self._announce, notice)

    def revoke(self, serials: frozenset[str]) -> None:
        if serials != self.revoked:
            self.revoked = serials
            network_loop().call_soon_threadsafe(self._drop_revoked)

    def is_revoked(self, peer: Peer) -> bool:
        return peer.identity is not None and peer.identity.serial in self.revoked

    # On the network loop.

    async def _start(self) -> None:
        options = [*_OPTIONS, ("grpc.max_allowed_incoming_connections", self._capacity.connections)]
        self._server, own = grpc.aio.server(handlers=[self], options=options), self._credentials
        try:
            if own:
                tls = grpc.ssl_server_credentials([(own.key, own.certificate)], own.children, require_client_auth=True)
                self.port = self._server.add_secure_port(self._listen, tls)
            else:
                self.port = self._server.add_insecure_port(self._listen)
        except RuntimeError:
            raise InputError(
                f"--listen {self._listen}: the port is in use, or the address is not this machine's. Choose another."
            ) from None
        await self._server.start()

    async def _stop(self) -> None:
        connections = [peer.connection for peer in self.peers.values() if peer.connection]
        await asyncio.gather(*(connection.drained() for connection in connections if not connection.engaged))
        for connection in connections:
            connection.end(HangUpError("its parent is stopping", grpc.StatusCode.UNAVAILABLE))
        await self._server.stop(1)

    def _set_requests(self, requests: dict[str, Payload | None]) -> None:
        for name, payload in requests.items():
            self._arrived.pop(name, None)
            peer = self.peers[name]
            peer.request = payload
            peer.drop_stale_reply()
            peer.ask()

    def _announce(self, notice: Notice) -> None:
        if notice != self._notice:
            self._notice = notice
            for peer in self.peers.copy().values():
                if peer.connection:
                    peer.connection.post(notice)

    def _drop_revoked(self) -> None:
        for peer in self.peers.copy().values():
            if peer.connection and self.is_revoked(peer):
                peer.connection.end(HangUpError("its certificate is revoked"))

    def service(self, handler_call_details: grpc.HandlerCallDetails) -> Any:
        method = handler_call_details.method

        async def serve(_: object, call: Call) -> None:
            who, fields = call.peer(), {"address": call.peer()}
            try:
                certificates = list(call.auth_context().get("x509_pem_cert", ()))
                identity = identify(certificates[0]) if self._credentials else None
                who = f"{identity.name} at {who}" if identity else who
                fields |= {"peer": identity.name} if identity else {}
                hello = await self._read_hello(call, method, identity)
                who = who if identity else f"{hello.name} at {who}"
                fields["peer"] = hello.name
                if not await self._run_connection(call, hello, identity):
                    log.warning("lost %s: %s", who, _BROKEN, extra=fields)
            except (HangUpError, MalformedError) as error:
                code = error.code if isinstance(error, HangUpError) else grpc.StatusCode.INVALID_ARGUMENT
                if code != grpc.StatusCode.UNAVAILABLE:
                    log.warning("refused %s: %s", who, ascii(str(error))[1:-1], extra=fields)
                call.set_code(code)
                call.set_details(str(error))
            except TimeoutError as error:
                log.warning("lost %s: %s", who, str(error) or "it sent no greeting", extra=fields)
            except asyncio.CancelledError:
                log.warning("lost %s: %s", who, _BROKEN, extra=fields)
                raise

        return grpc.stream_stream_rpc_method_handler(serve)

    async def _read_hello(self, call: Call, method: str, identity: Identity | None) -> Hello:
        if method != METHOD:
            theirs = method.removeprefix(SERVICE + "V")
            reason = f"it speaks protocol version {theirs!r:.60}, not {VERSION}. Run the same release on both sides"
            raise HangUpError(reason, grpc.StatusCode.UNIMPLEMENTED)
        if identity and identity.serial in self.revoked:
            raise HangUpError("its certificate is revoked")
        data = await asyncio.wait_for(call.read(), 2 * GRACE)
        hello = parse(data) if isinstance(data, bytes) else None
        if not isinstance(hello, Hello):
            raise MalformedError("it did not begin with a greeting")
        if identity and (hello.name, hello.role) != (identity.name, identity.role):
            raise HangUpError(f"it poses as the {hello.role} {hello.name}, but is the {identity.role} {identity.name}")
        if hello.role != self._role:
            raise HangUpError(
                f"its role is {hello.role}, but this node takes {self._role}s. Check the address and topology.edges"
            )
        if hello.name not in self.peers and len(self.peers) >= MAX_CHILDREN:
            raise HangUpError(f"this node has its limit of {MAX_CHILDREN} children", grpc.StatusCode.RESOURCE_EXHAUSTED)
        replaces = hello.name in self.peers and self.peers[hello.name].connection
        if self._connected >= self._capacity.children and not replaces:
            raise HangUpError(
                f"the parent is full: its limit of {self._capacity.files} open files leaves room for "
                f"{self._capacity.children} children. Raise its hard limit (`ulimit -Hn`, LimitNOFILE=) or add an edge",
                grpc.StatusCode.RESOURCE_EXHAUSTED,
            )
        return hello

    async def _run_connection(self, call: Call, hello: Hello, identity: Identity | None) -> bool:
        """Serve a child until its connection ends. Returns whether it said goodbye."""
        peer, said_goodbye = self.expect(hello.name), False
        peer.connection_rate.spend()
        await self._replace_connection(peer, hello)
        connection = Connection(call.read, call.write, hello.has, self.traffic)
        peer.identity, peer.instance, peer.holds = identity, hello.instance, hello.holds
        peer.connection, peer.busy, peer.report = connection, False, None
        connection.post(Welcome(peer.assembly.has))
        if self._notice:
            connection.post(self._notice)
        peer.ask()
        if self.is_revoked(peer):  # revoked since its Hello was read
            self._drop_revoked()
        self.changed.set()

        def handle(frame: Frame) -> None:
            nonlocal said_goodbye
            if isinstance(frame, Goodbye) and not said_goodbye:
                said_goodbye = True
            elif peer.connection is connection:
                if reply := peer.take(frame, self.reply_limit):
                    self._arrived[peer.name] = reply
                if not peer.assembly.unfinished:
                    self.changed.set()

        self._connected += 1
        try:
            await connection.run(handle)
            if peer.assembly.unfinished:
                log.warning("%s hung up in the middle of a reply, which counts only when whole", peer.name)
            return said_goodbye
        except asyncio.CancelledError:
            if said_goodbye:  # a child that is stopping waits only briefly for its stream to close
                return True
            raise
        finally:
            self._connected -= 1
            if peer.connection is connection:
                peer.connection, peer.left, peer.heard = None, time.monotonic(), connection.heard
                peer.drop_stale_reply()
                self.changed.set()

    async def _replace_connection(self, peer: Peer, hello: Hello) -> None:
        """A name has one connection. An earlier process keeps it for as long as it answers."""
        while (old := peer.connection) and peer.instance != hello.instance:
            asked = time.monotonic()
            old.probe()
            while (
                peer.connection is old and old.heard <= asked and time.monotonic() - asked < QUICKEST_BEAT + GRACE + 1
            ):
                await asyncio.sleep(0.05)
            if peer.connection is old:
                peer.doubled = time.time()
                raise HangUpError(
                    "another live process holds this name. Enrol each node under its own",
                    grpc.StatusCode.ALREADY_EXISTS,
                )
        if peer.connection:
            peer.connection.end(HangUpError("it has connected anew", grpc.StatusCode.UNAVAILABLE))
