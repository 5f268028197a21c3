"""What a parent refuses. Each refusal is logged, and another child is served all the same."""

import dataclasses
import threading

import pytest

from fedtier.common.errors import InputError
from fedtier.common.protocol.messages import VERSION, pack, squeeze
from fedtier.link.flower.messages import body_of, instruction, node_id, record
from fedtier.link.grpc.frames import CHUNK, MAX_FRAME, SERVICE, Beat, Chunk, Hello, Report, Start, Welcome
from tests.deployment.fleet import until
from tests.link.wires import Wires, ask, reply_of, served


@pytest.fixture
def grid(wires):
    grid = wires.grid()
    honest = wires.child(grid, "honest")
    yield grid
    assert served(grid, honest, "honest")


def test_a_certificate_of_another_fleet_gets_no_connection(wires, grid, tmp_path, logged):
    foreign = Wires(tmp_path / "other").credentials("stranger")
    trusting = dataclasses.replace(foreign, parents=wires.credentials("honest").parents)
    wires.link("stranger", grid.port, credentials=trusting)
    logged("no connection to")
    assert list(grid.peers) == ["honest"]


@pytest.mark.parametrize("connected", [False, True])
def test_a_revoked_node_is_refused_and_gives_up(wires, grid, logged, connected):
    wires.credentials("a")
    link = wires.child(grid, "a") if connected else None
    wires.fleet.revoke("a")
    grid.revoke(wires.fleet.revoked())
    link = link or wires.link("a", grid.port)
    with pytest.raises(InputError, match="refused a: its certificate is revoked"):
        until(link.check, 20)
    logged("refused a at", "revoked")
    assert grid.get_node_ids() == [node_id("honest")]


@pytest.mark.parametrize(
    ("role", "reason"), [("edge", "poses as the edge a, but is the client a"), ("client", "this node takes edges")]
)
def test_a_device_is_not_taken_for_an_edge(wires, logged, role, reason):
    server = wires.grid("edge")
    code, details = wires.raw(server, "a", greeting=Hello("a", role, b"")).refusal()
    assert code == "PERMISSION_DENIED" and reason in details and not server.peers
    logged("refused a at", reason)
    assert wires.raw(server, "edge").next(Welcome)


def test_a_device_is_not_taken_for_another(wires, grid, logged):
    assert wires.raw(grid, "a", greeting=Hello("honest", "client", b"")).refusal()[0] == "PERMISSION_DENIED"
    logged("refused a at", "poses as the client honest")


def test_another_protocol_version_is_named(wires, grid, logged):
    code, details = wires.raw(grid, "a", method=f"{SERVICE}V999").refusal()
    assert code == "UNIMPLEMENTED" and f"version '999', not {VERSION}" in details
    logged("refused a at", "version '999'")


def test_a_second_reply_is_refused(wires, grid, logged):
    raw = wires.raw(grid, "a")
    ask(grid, "a")
    request = raw.next(Start).digest
    raw.reply(b"first", request)
    raw.reply(b"second", request)
    logged("refused a reply from a")
    assert reply_of(grid, "a") == b"first" and not grid.pull_messages(["a"])


def test_a_reply_to_another_round_is_refused(wires, grid, logged):
    raw = wires.raw(grid, "a")
    ask(grid, "a", b"round 1")
    first = raw.next(Start).digest
    grid.withdraw()
    ask(grid, "a", b"round 2")
    second = raw.next(Start).digest
    raw.reply(b"late", first)
    raw.reply(b"timely", second)
    assert reply_of(grid, "a") == b"timely"
    logged("refused a reply from a")


def test_a_second_live_holder_is_refused_and_the_first_is_marked(wires, grid, logged):
    assert wires.raw(grid, "honest").refusal()[0] == "ALREADY_EXISTS"
    logged("refused honest at", "another live process")
    assert grid.peers["honest"].node("").doubled


def test_a_new_process_takes_the_name_of_one_that_has_fallen_silent(wires, hurried):
    grid = wires.grid()
    wires.raw(grid, "a").next(Welcome)
    assert served(grid, wires.child(grid, "a"), "a")
    assert grid.peers["a"].doubled is None


BAD = {
    "garbled": ([b"\xc1garbage"], "INVALID_ARGUMENT", "garbled frame"),
    "truncated frame": ([pack(Start(b"digest", 9))[:-3]], "INVALID_ARGUMENT", "garbled frame"),
    "truncated chunk": ([Start(b"d", 9), Chunk(memoryview(b"short"))], "INVALID_ARGUMENT", "cut short"),
    "stray chunk": ([Chunk(memoryview(b"x"))], "INVALID_ARGUMENT", "belongs to no message"),
    "oversized message": ([Start(b"d", 1 << 40)], "INVALID_ARGUMENT", "the limit is 4194304"),
    "oversized frame": ([bytes(MAX_FRAME + 1)], "RESOURCE_EXHAUSTED", str(MAX_FRAME)),
    "too frequent": ([Beat(1)] * 2000, "RESOURCE_EXHAUSTED", "unasked frames a second"),
    "an edge's frame": ([Report("0" * 8, 0, "", squeeze(pack([])))], "INVALID_ARGUMENT", "no place here"),
}


@pytest.mark.parametrize(("frames", "code", "reason"), BAD.values(), ids=BAD)
def test_a_bad_message_is_refused_with_a_reason(wires, grid, logged, frames, code, reason):
    raw = wires.raw(grid, "a")
    raw.next(Welcome)
    raw.send(*frames)
    refusal = raw.refusal()
    assert refusal[0] == code and reason in refusal[1]
    logged(" a at", reason)


def test_a_stream_that_ends_without_a_goodbye_is_logged_as_lost(wires, grid, logged, caplog):
    wires.child(grid, "polite").__exit__(None)
    wires.raw(grid, "abrupt").hang_up()
    logged("lost abrupt at")
    assert not grid.peers["polite"].connection and "lost polite" not in caplog.text


def test_a_connection_must_begin_with_a_greeting(wires, grid, logged):
    assert wires.raw(grid, "a", greeting=Beat(1)).refusal()[0] == "INVALID_ARGUMENT"
    logged("refused a at", "greeting")


def test_too_frequent_connections_are_refused(wires, grid, logged):
    for _ in range(60):
        wires.raw(grid, "a").hang_up()
    logged("refused a at", "connections a second")


def test_half_a_reply_does_not_count(wires, grid, logged):
    raw = wires.raw(grid, "a")
    ask(grid, "a")
    raw.send(Start(b"d", 2 * CHUNK, 0, raw.next(Start).digest), Chunk(memoryview(bytes(CHUNK))))
    raw.hang_up()
    logged("a hung up in the middle of a reply")
    assert not grid.pull_messages(["a"])


def test_as_a_grid_it_returns_the_replies_that_came_in_time(wires):
    grid = wires.grid()
    quick, _ = wires.child(grid, "quick"), wires.child(grid, "slow")
    threading.Thread(target=lambda: quick.reply(until(lambda: quick.request), b"done")).start()
    replies = grid.send_and_receive([instruction(record(b"work"), node) for node in grid.get_node_ids()], timeout=2)
    assert [(reply.metadata.src_node_id, body_of(reply)) for reply in replies] == [(node_id("quick"), b"done")]


def test_a_port_in_use_is_bad_input(wires, grid):
    with pytest.raises(InputError, match="the port is in use"):
        wires.grid(port=grid.port)
