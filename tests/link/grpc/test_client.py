import random
import time
from datetime import timedelta

import pytest

from fedtier.link.flower.messages import body_of
from fedtier.link.pki import authority, credentials
from fedtier.link.pki.enrolment import Enrolment, enrol
from tests.deployment.fleet import free_port, until
from tests.link.wires import Relay, ask, reply_of, served


def test_a_child_may_start_before_its_parent(wires, logged):
    port = free_port()
    link = wires.link("a", port)
    logged("no connection to")
    assert served(wires.grid(port=port), link, "a")


def test_a_long_training_step_keeps_its_connection(wires, hurried):
    grid = wires.grid()
    relay = wires.enter_context(Relay(grid.port))
    link = wires.child(grid, "a", relay.port)
    ask(grid, "a")
    request, end = until(lambda: link.request), time.monotonic() + 3.5
    while time.monotonic() < end:  # busy, as training is, for more than twice the longest silence
        pass
    link.reply(request, b"trained")
    assert reply_of(grid, "a") == b"trained" and relay.connections == 1


def test_both_ends_notice_a_silent_connection_and_make_another(wires, hurried, logged):
    grid = wires.grid()
    relay = wires.enter_context(Relay(grid.port))
    link = wires.child(grid, "a", relay.port)
    relay.mute = True
    logged("lost a at", "silent for")
    logged("no connection to", "silent for")
    relay.mute = False
    assert served(grid, link, "a")


@pytest.mark.parametrize("way", ["down", "up"])
def test_a_transfer_goes_on_from_where_it_was_cut(wires, way):
    grid, large = wires.grid(), random.Random(0).randbytes(4_000_000)
    down, up = (large, b"reply") if way == "down" else (b"request", large)
    relay = wires.enter_context(Relay(grid.port))
    link = wires.child(grid, "a", relay.port)
    # gRPC drops what it has buffered, which on a busy machine can be all of it.
    assembly = link._assembly if way == "down" else grid.peers["a"].assembly
    relay.before_cut = lambda: until(lambda: assembly.has and assembly.has.size > 2_500_000)
    relay.cut_after = 3_000_000
    ask(grid, "a", down)
    while not (replies := grid.pull_messages(["a"])):
        if request := link.request:
            assert request.body == down
            link.reply(request, up)
        time.sleep(0.01)
    assert body_of(replies[0]) == up and relay.connections == 2
    assert relay.passed < 6_500_000  # starting over would take 7 MB


def test_a_child_moves_to_its_next_parent_when_its_own_stays_down(wires, hurried, logged):
    grid = wires.grid()
    assert served(grid, wires.link("a", free_port(), grid.port), "a")
    logged(f"moving to 127.0.0.1:{grid.port}")


def test_a_child_stays_with_a_parent_that_is_soon_back(wires):
    other, own = wires.grid(), wires.grid()
    relay = wires.enter_context(Relay(own.port))
    link = wires.link("a", relay.port, other.port)
    until(own.get_node_ids)
    relay.cut_after = 0
    assert served(own, link, "a") and relay.connections == 2 and not other.peers


@pytest.mark.parametrize(("early", "words"), [("a", "this machine's clock reads"), ("server", "a clock is wrong")])
def test_a_clock_that_is_behind_is_named_and_waited_for(wires, monkeypatch, logged, early, words):
    """A certificate that starts in five seconds is what a clock that runs behind makes of any."""
    with monkeypatch.context() as patch:
        patch.setattr(authority, "BACKDATED", timedelta(seconds=-5))
        wires.credentials("a") if early == "a" else enrol(wires.folder / "fleet", Enrolment(renew_server=True))
    grid = wires.grid()
    link = wires.link("a", grid.port)
    logged("trying again", words)
    assert served(grid, link, "a")


def test_a_certificate_that_has_expired_only_by_the_parents_clock_is_named(wires, monkeypatch, logged):
    with monkeypatch.context() as patch:
        patch.setattr(authority, "BACKDATED", timedelta(days=3))
        issue = authority.Authority.issue
        patch.setattr(authority.Authority, "issue", lambda self, name, role, hosts, _: issue(self, name, role, (), -1))
        identity = wires.credentials("a").identity
    monkeypatch.setattr(
        "fedtier.link.grpc.client.clock_problem", lambda own, now: credentials.clock_problem(own, now - 2 * 86_400)
    )
    grid = wires.grid()
    wires.link("a", grid.port)
    logged("trying again", "has expired", time.strftime("%Y-%m-%d %H:%M", time.gmtime(identity.expires)), "--renew")
    assert not grid.peers


@pytest.mark.parametrize("signal", [SystemExit, KeyboardInterrupt])
def test_a_child_that_is_stopped_is_not_logged_as_lost(wires, logged, caplog, signal):
    grid = wires.grid()
    wires.child(grid, "stopped").__exit__(signal)
    wires.child(grid, "crashed").__exit__(RuntimeError)
    logged("lost crashed at")
    assert not grid.peers["stopped"].connection and "lost stopped" not in caplog.text
