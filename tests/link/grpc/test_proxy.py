import socket
import threading
from contextlib import suppress

import grpc
import pytest

from fedtier.link.grpc.client import LinkClient
from fedtier.link.grpc.proxy import is_local
from tests.link.wires import served
from tests.test_compose import NODES, SERVICES


@pytest.fixture
def proxy(monkeypatch):
    """The first line of each request to a proxy on loopback, which refuses them all."""
    requests = []

    def refuse():
        with suppress(OSError):
            while True:
                with listener.accept()[0] as connection:
                    requests.append(connection.recv(1 << 12).decode().partition("\r\n")[0])
                    connection.sendall(b"HTTP/1.0 403 Forbidden\r\n\r\n")

    with socket.create_server(("127.0.0.1", 0)) as listener:
        for name in ("grpc_proxy", "https_proxy", "no_grpc_proxy", "no_proxy"):
            monkeypatch.delenv(name, raising=False)
        monkeypatch.setenv("http_proxy", f"http://user:secret@127.0.0.1:{listener.getsockname()[1]}")
        threading.Thread(target=refuse, daemon=True).start()
        yield requests


def dial(wires, address):
    return wires.enter_context(LinkClient("a", "client", [address], wires.credentials("a"), threading.Event()))


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost"])
def test_loopback_is_dialled_directly(proxy, wires, host):
    grid = wires.grid()
    assert served(grid, dial(wires, f"{host}:{grid.port}"), "a") and not proxy


def test_another_host_is_dialled_through_the_proxy_and_a_failure_says_so(proxy, wires, logged, caplog):
    dial(wires, "edge.invalid:9000")
    logged("no connection to", "http_proxy is set")
    assert proxy[0].startswith("CONNECT edge.invalid:9000") and "secret" not in caplog.text


def test_the_environment_of_compose_turns_the_proxy_off(proxy, wires, monkeypatch):
    (value,) = {SERVICES[node]["environment"]["grpc_proxy"] for node in NODES}
    monkeypatch.setenv("grpc_proxy", value)
    own = wires.credentials("a")
    tls = grpc.ssl_channel_credentials(own.parents, own.key, own.certificate)
    with grpc.secure_channel(f"127.0.0.1:{wires.grid().port}", tls) as channel:  # with gRPC's own choice of proxy
        grpc.channel_ready_future(channel).result(20)
    assert not proxy


def test_every_spelling_of_this_machine_is_local():
    local = ["LocalHost.", "edge.localhost", "127.0.1.1", "0.0.0.0", "[::1]", "[::ffff:127.0.0.1]"]
    others = ["localhost.example.org", "edge-0", "192.0.2.1", "[2001:db8::1]"]
    assert [host for host in local + others if is_local(f"{host}:9000")] == local
