import threading

import pytest

from fedtier.link.grpc.causes import cause_of
from fedtier.link.grpc.client import LinkClient
from fedtier.link.grpc.server import LinkServer
from tests.deployment.fleet import free_port
from tests.link.wires import Relay, Wires, ask

PREAMBLE = "failed to connect to all addresses; last error: UNKNOWN: ipv6:%5B::1%5D:9000: "


def test_each_common_mistake_is_named_without_grpcs_words(wires, logged, tmp_path):
    own, tls = wires.credentials("a"), wires.grid().port
    plain = wires.enter_context(LinkServer("127.0.0.1:0", None, "client", threading.Event())).port
    (tmp_path / "other").mkdir()
    stranger = wires.enter_context(Wires(tmp_path / "other")).credentials("a")
    mistakes = {
        "nothing listens": (free_port(), own),
        "to a child with --insecure": (tls, None),
        "does not speak TLS": (plain, own),
        "the same FLEET": (tls, stranger),
    }
    for port, credentials in mistakes.values():
        wires.enter_context(LinkClient("a", "client", [f"127.0.0.1:{port}"], credentials, threading.Event()))
    for words, (port, _) in mistakes.items():
        assert "ipv4" not in logged(f"no connection to 127.0.0.1:{port}", words)[0]


def test_a_connection_that_is_cut_is_called_broken(wires, logged):
    relay = wires.enter_context(Relay((grid := wires.grid()).port))
    wires.child(grid, "a", relay.port)
    relay.cut_after = 0
    ask(grid, "a")
    assert "Socket" not in logged("no connection to", "the connection broke")[0]


@pytest.mark.parametrize(
    ("details", "words"),
    [
        ("errors resolving edge:9000: [field:hostname lookup error:address lookup failed for edge]", "looked up"),
        (PREAMBLE + "Failed to connect to remote host: No route to host", "no route"),
        (PREAMBLE + "connection attempt timed out before receiving SETTINGS frame", "does not answer"),
        (PREAMBLE + "UNAUTHENTICATED: Hostname Verification Check failed.", "--server-host"),
    ],
)
def test_causes_that_need_a_network_are_known_by_their_text(details, words):
    assert words in cause_of(details, welcomed=False)


def test_an_unknown_text_and_a_parents_own_reason_are_kept():
    assert cause_of(PREAMBLE + "something new", welcomed=False) == "something new"
    assert cause_of("its parent is stopping", welcomed=True) == "its parent is stopping"
