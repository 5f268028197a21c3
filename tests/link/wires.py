"""Parents and children of one fleet in this process, over real TLS on loopback."""

import queue
import socket
import threading
from contextlib import ExitStack, suppress

import grpc

from fedtier.common.protocol.messages import pack
from fedtier.link.flower.messages import body_of, instruction, node_id, record
from fedtier.link.grpc.client import LinkClient
from fedtier.link.grpc.connection import Payload, parse
from fedtier.link.grpc.frames import METHOD, Hello
from fedtier.link.grpc.server import LinkServer
from fedtier.link.pki.credentials import load_credentials
from fedtier.link.pki.enrolment import Enrolment, FleetFolder, enrol
from tests.deployment.fleet import until


class Wires(ExitStack):
    def __init__(self, folder):
        super().__init__()
        self.folder = folder
        enrol(folder / "fleet", Enrolment(names=["edge"], role="edge", out=folder))
        self.fleet = FleetFolder(folder / "fleet")

    def credentials(self, name):
        if not (self.folder / name).exists():
            enrol(self.folder / "fleet", Enrolment(names=[name], role="client", out=self.folder))
        return load_credentials(self.folder / name, "edge" if name == "edge" else "client")

    def grid(self, role="client", port=0):
        grid = LinkServer(f"127.0.0.1:{port}", self.fleet.server_credentials(), role, threading.Event())
        grid.reply_limit = 1 << 22
        return self.enter_context(grid)

    def link(self, name, *ports, credentials=None):
        parents = [f"127.0.0.1:{port}" for port in ports]
        own = credentials or self.credentials(name)
        return self.enter_context(LinkClient(name, "client", parents, own, threading.Event()))

    def child(self, grid, name, port=None):
        """An link that has connected."""
        link = self.link(name, port or grid.port)
        until(lambda: not link.away and node_id(name) in grid.get_node_ids())
        return link

    def raw(self, grid, name, *, greeting=None, method=METHOD):
        """A child that sends what it is given, after its greeting."""
        own = self.credentials(name)
        tls = grpc.ssl_channel_credentials(own.parents, own.key, own.certificate)
        channel = self.enter_context(grpc.secure_channel(f"127.0.0.1:{grid.port}", tls))
        raw = Raw(channel.stream_stream(method))
        self.callback(raw.hang_up)
        raw.send(greeting or Hello(name, own.identity.role, b"raw"))
        return raw


class Raw:
    def __init__(self, method):
        self._out = queue.SimpleQueue()
        self._call = method(iter(self._out.get, None), timeout=30)

    def send(self, *frames):
        for frame in frames:
            self._out.put(frame if isinstance(frame, bytes) else pack(frame))

    def reply(self, body, answers):
        self.send(*Payload.of(body, answers).frames(0))

    def hang_up(self):
        self._out.put(None)

    def next(self, kind):
        return next(frame for frame in map(parse, self._call) if isinstance(frame, kind))

    def refusal(self):
        with suppress(grpc.RpcError):
            list(self._call)
        return self._call.code().name, self._call.details()


class Relay:
    """Passes connections on to `target`. It cuts one when `cut_after` bytes have passed, and none passes if `mute`."""

    def __init__(self, target):
        self._target, self._listener = target, socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        self.passed, self.connections, self.cut_after, self.mute = 0, 0, None, False
        self.before_cut = lambda: None
        self._sockets = [self._listener]
        threading.Thread(target=self._accept, daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._cut(self._sockets)
        for end in self._sockets:
            end.close()

    def _accept(self):
        with suppress(OSError):
            while True:
                ends = self._listener.accept()[0], socket.create_connection(("127.0.0.1", self._target))
                self._sockets += ends
                self.connections += 1
                for pair in (ends, ends[::-1]):
                    threading.Thread(target=self._pass, args=pair, daemon=True).start()

    def _pass(self, source, sink):
        with suppress(OSError):
            while data := source.recv(1 << 14):
                if self.cut_after is not None and self.passed > self.cut_after:
                    self.cut_after = None
                    self.before_cut()
                    break
                if not self.mute:
                    sink.sendall(data)
                    self.passed += len(data)
        if not self.mute:
            self._cut((source, sink))

    def _cut(self, ends):
        for end in ends:
            with suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)


def ask(grid, name, body=b"request"):
    grid.expect(name)
    grid.push_messages([instruction(record(body), node_id(name))])


def reply_of(grid, name):
    (reply,) = until(lambda: grid.pull_messages([name]))
    return body_of(reply)


def served(grid, link, name):
    """Whether a request and its reply get through."""
    ask(grid, name, b"ping")
    link.reply(until(lambda: link.request), b"pong")
    return reply_of(grid, name) == b"pong"
