import threading
import time

import pytest

from fedtier.common.storage.store import MemoryStore
from fedtier.link.flower.children import Answer
from fedtier.link.flower.messages import body_of, record
from fedtier.link.flower.poll import Poll
from fedtier.link.membership.roster import Roster, Rules
from tests.deployment.fleet import until


class Children:
    reply_limit = 100

    def request(self, name):
        return record(b"work")

    def read(self, name, reply):
        return Answer(verdict=body_of(reply).decode())


class Site:
    """A parent, and children of which those in `says` answer at once."""

    def __init__(self, wires, names):
        self.wires, self.grid, self.store = wires, wires.grid(), MemoryStore()
        self.links, self.says, self.when_paused, self.pauses = {}, {}, None, []
        self.roster = Roster(self.grid, self.store, self._on_tick)
        for name in names:
            self.join(name)
        self.admits(*names)

    def join(self, name):
        self.links[name], self.says[name] = self.wires.child(self.grid, name), b"kept"

    def leave(self, name):
        self.links.pop(name).__exit__(None)
        until(lambda: not self.grid.peers[name].connection)

    def admits(self, *names):
        until(lambda: self.roster.wait() or set(names) <= self.roster.members.keys(), 20)

    def round(self, deadline=None, quorum=0.3, least=10, slow=False):
        poll, self._end = Poll(Children(), self.roster.members, slow=slow), time.monotonic() + 20
        self.roster.complete(poll, Rules(deadline, quorum, least))
        return {verdict.node: verdict.verdict for verdict in poll.verdicts([])}

    _end = float("inf")

    def _on_tick(self):
        assert time.monotonic() < self._end, "the round never ends"
        if self.roster.paused and not self.pauses:
            self.pauses.append(self.roster.paused)
            self.when_paused()
        for name, link in self.links.items():
            if (request := link.request) and name in self.says:
                link.reply(request, self.says[name])


def test_children_join_late_leave_and_return(wires, logged):
    site = Site(wires, "a")
    assert site.round() == {"a": "kept"}
    site.join("b")
    site.admits("b")
    assert site.round() == {"a": "kept", "b": "kept"}
    site.leave("a")
    assert site.round(deadline=1.5) == {"a": "missing", "b": "kept"}
    logged("going on without a")
    assert site.round() == {"b": "kept"}
    site.join("a")
    site.admits("a")
    assert site.round() == {"a": "kept", "b": "kept"}


@pytest.mark.parametrize("deadline", [1.5, None])
def test_a_slow_child_is_left_out_until_it_has_caught_up(wires, deadline):
    site = Site(wires, "ab")
    del site.says["b"]
    assert site.round(deadline, least=0.3) == {"a": "kept", "b": "missing"}
    assert site.round(deadline) == {"a": "kept"}
    site.says["b"] = b"kept"
    site.admits("b")
    assert site.round(10) == {"a": "kept", "b": "kept"}


def test_a_child_that_is_back_within_the_deadline_is_waited_for(wires):
    site = Site(wires, "ab")
    site.leave("b")
    threading.Timer(0.5, lambda: setattr(site, "links", site.links | {"b": wires.child(site.grid, "b")})).start()
    assert site.round(deadline=15) == {"a": "kept", "b": "kept"}


@pytest.mark.parametrize("deadline", [0.1, None])
def test_slow_work_is_awaited_beyond_the_deadline_unless_the_child_has_gone(wires, hurried, deadline):
    site = Site(wires, "abc")
    site.leave("c")
    del site.says["b"]
    threading.Timer(1, site.says.update, kwargs={"b": b"kept"}).start()
    assert site.round(deadline, least=0.1, slow=True) == {"a": "kept", "b": "kept", "c": "missing"}


def test_with_no_deadline_an_absent_child_is_given_up(wires, hurried):
    site = Site(wires, "ab")
    site.leave("b")
    assert site.round(least=1000) == {"a": "kept", "b": "missing"}


def test_below_the_quorum_a_round_waits_and_takes_a_newcomer(wires):
    site = Site(wires, "ab")
    site.leave("b")
    site.when_paused = lambda: site.join("c")
    assert site.round(deadline=1.5, quorum=1) == {"a": "kept", "b": "missing", "c": "kept"}
    assert site.pauses == ["1 of the 2 answers that the quorum needs; waiting for b"] and not site.roster.paused


@pytest.mark.parametrize(("verdict", "pauses"), [(b"abstained", 0), (b"failed", 1)])
def test_abstaining_counts_towards_the_quorum_and_failing_does_not(wires, verdict, pauses):
    site = Site(wires, "ab")
    site.says["b"], site.when_paused = verdict, lambda: site.join("c")
    site.round(quorum=1)
    assert len(site.pauses) == pauses


def test_a_revoked_child_is_neither_waited_for_nor_needed_for_the_quorum(wires):
    site = Site(wires, "ab")
    del site.says["b"]
    site.when_paused = lambda: None
    wires.fleet.revoke("b")
    site.grid.revoke(wires.fleet.revoked())
    assert site.round(deadline=1000, quorum=1) == {"a": "kept", "b": "missing"}
    until(lambda: site.roster.wait() or list(site.roster.members) == ["a"], 20)


def test_a_restarted_parent_knows_its_roster_and_their_last_contact(wires):
    before = time.time()
    site = Site(wires, "a")
    roster = Roster(wires.grid(), site.store, lambda: None)
    (node,) = roster.nodes()
    assert list(roster.members) == ["a"] and not node.connected and before < node.last_contact < time.time()
