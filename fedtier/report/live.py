"""A run's page over HTTP while it trains. Nothing is read or drawn until somebody asks."""

import hashlib
import logging
import os
import secrets
import selectors
import socket
import stat
import sys
import threading
import time
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from socketserver import ThreadingTCPServer
from urllib.parse import urlsplit

from fedtier.common.errors import InputError
from fedtier.common.storage.files import write_atomically
from fedtier.report.page import page
from fedtier.report.record import Reader
from fedtier.report.scripts.following import FOLLOW_EVERY, HIDDEN_WAIT

log = logging.getLogger(__name__)
OFF = "off"
REST = 10  # a page is served again for so many times as long as it took to make: readers cannot starve the run
USUAL_PORTS = range(49152, 61000)  # which no service is registered for
TOKEN_FILE, TOKEN_BYTES = "live.token", 16
FORBIDDEN = f"Open the address that the run printed after `live at`. It ends with the text of RUN/{TOKEN_FILE}."

Show = Callable[[Path], None]  # is given the RUN, once that is open


class _Pages:
    def __init__(self, run: Path) -> None:
        self._run, self._lock = run, threading.Lock()
        self._reader: Reader | None = None
        self._stale, self._ended = 0.0, threading.Event()
        self._followed = -float("inf")  # until when an open page is known to be asking for newer ones

    def followed(self, wait: float) -> None:
        """Note that a page is open, and hold its request for `wait` seconds or until the run ends."""
        self._followed = max(self._followed, time.monotonic() + wait)
        self._ended.wait(wait)

    def latest(self) -> tuple[bytes, str]:
        """The page, and its version."""
        with self._lock:
            if (began := time.monotonic()) >= self._stale:
                self._reader = self._reader or Reader(self._run)
                content = page(self._reader.now(), served=True)
                self._made = content, f'"{hashlib.sha256(content).hexdigest()[:16]}"'
                self._stale = began + REST * (time.monotonic() - began)
            return self._made

    def end(self) -> None:
        """Give open pages the time to fetch the last one."""
        with self._lock:
            self._stale = 0.0
        self._ended.set()
        if time.monotonic() - self._followed < 3 * FOLLOW_EVERY:
            with suppress(InputError):
                self.latest()
            time.sleep(1.5 * FOLLOW_EVERY)


class _Server(ThreadingTCPServer):
    allow_reuse_address = daemon_threads = True
    pages: _Pages
    token: str

    def __init__(self, host: str, port: int) -> None:
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        super().__init__((host, port), _Handler)
        self.host, self.timeout = host, 0

    def serve_until(self, closed: socket.socket) -> None:
        """Unlike `serve_forever`, this never wakes without cause and ends at once."""
        with selectors.DefaultSelector() as selector:
            for source in (self.socket, closed):
                selector.register(source, selectors.EVENT_READ)
            while all(key.fileobj is not closed for key, _ in selector.select()):
                self.handle_request()

    def handle_error(self, request: object, client_address: object) -> None:
        if not isinstance(sys.exception(), OSError):  # which is a reader who went away
            log.warning("the live page could not be made", exc_info=True)


class _Handler(BaseHTTPRequestHandler):
    server: _Server
    timeout = 10

    def do_GET(self) -> None:
        if not secrets.compare_digest(self.path.partition("?")[0].encode(), f"/{self.server.token}".encode()):
            return self._refuse(HTTPStatus.FORBIDDEN, FORBIDDEN)
        if held := self.headers.get("If-None-Match"):
            self.server.pages.followed(HIDDEN_WAIT if self.headers.get("Prefer") == f"wait={HIDDEN_WAIT}" else 0)
        try:
            content, version = self.server.pages.latest()
        except InputError as error:
            return self._refuse(HTTPStatus.SERVICE_UNAVAILABLE, str(error))
        status, body = (HTTPStatus.NOT_MODIFIED, b"") if held == version else (HTTPStatus.OK, content)
        return self._send(status, "html", body, {"ETag": version})

    def _refuse(self, status: HTTPStatus, why: str) -> None:
        self._send(status, "plain", why.encode(errors="replace"), {})

    def _send(self, status: HTTPStatus, kind: str, body: bytes, headers: dict[str, str]) -> None:
        self.send_response_only(status)
        headers |= {"Content-Type": f"text/{kind}; charset=utf-8", "Content-Length": str(len(body))}
        for name, value in (headers | {"Cache-Control": "no-store", "X-Content-Type-Options": "nosniff"}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, format: str, *args: object) -> None:
        """Standard error belongs to the run."""


def _listen(address: str) -> _Server:
    try:
        parts = urlsplit(f"//127.0.0.1:{address}" if address.isdecimal() else f"//{address}")
        if not parts.hostname or parts.port is None or parts.path:
            raise ValueError
    except ValueError:
        raise InputError(f"--live {address!r} is no address. Write PORT, HOST:PORT or {OFF}.") from None
    try:
        return _Server(parts.hostname, parts.port)
    except (OSError, TypeError) as error:
        raise InputError(f"--live {address}: {error}. Choose another port or address, or {OFF}.") from None


def _listen_as_usual(run: Path) -> _Server | None:
    """A RUN gets the same port at every start if that is free, so that an open page finds a resumed run."""
    with suppress(OSError):
        return _Server("127.0.0.1", USUAL_PORTS[zlib.crc32(bytes(run)) % len(USUAL_PORTS)])
    try:
        return _Server("127.0.0.1", 0)
    except OSError as error:
        log.warning("there will be no live page: %s", error)  # nobody asked for one, so the run goes on
        return None


def _token_of(run: Path) -> str:
    """The secret in the page's address. A RUN keeps it, so that an open page finds a resumed run."""
    with suppress(OSError, ValueError):
        if len(token := bytes.fromhex((run / TOKEN_FILE).read_text())) == TOKEN_BYTES:
            return token.hex()
    new = secrets.token_hex(TOKEN_BYTES)
    write_atomically(run / TOKEN_FILE, f"{new}\n".encode(), 0o600, durable=False)
    return new


def _others_read_stderr() -> bool:
    """Whether it goes to a file that other users can read, or to systemd's journal."""
    with suppress(OSError, ValueError, AttributeError):
        found = os.fstat(sys.stderr.fileno())
        shared = stat.S_ISREG(found.st_mode) and found.st_mode & (stat.S_IRGRP | stat.S_IROTH)
        return bool(shared) or os.environ.get("JOURNAL_STREAM") == f"{found.st_dev}:{found.st_ino}"
    return False


@contextmanager
def _serving(server: _Server, run: Path, shared_log: bool) -> Iterator[None]:
    closing, closed = socket.socketpair()
    server.pages, server.token = _Pages(run), _token_of(run)
    thread = threading.Thread(target=server.serve_until, args=(closed,), name="fedtier-live", daemon=True)
    with closing, closed:
        thread.start()
        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(server.host, server.host)
        host = f"[{host}]" if ":" in host else host
        ending = f"TOKEN, where TOKEN is the text of {run / TOKEN_FILE}" if shared_log else server.token
        print(f"live at http://{host}:{server.server_address[1]}/{ending}", file=sys.stderr)
        try:
            yield
        finally:
            server.pages.end()
            closing.send(b"\0")
            thread.join()


@contextmanager
def live_page(address: str, *, shared_log: bool = False) -> Iterator[Show]:
    """An empty `address` is a free port on loopback. Any other is taken at once, to refuse a bad one early.

    With `shared_log`, standard error is sent elsewhere, so the token is not printed.
    """
    with ExitStack() as stack:
        given = stack.enter_context(_listen(address)) if address not in ("", OFF) else None

        def show(run: Path) -> None:
            usual = None if address else _listen_as_usual(run.resolve())
            if server := given or (usual and stack.enter_context(usual)):
                stack.enter_context(_serving(server, run.absolute(), shared_log or _others_read_stderr()))

        yield show
