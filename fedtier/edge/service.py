"""`fedtier edge`: an edge as a process of its own, with its server above and its devices below."""

import time
from contextlib import suppress

import msgspec

from fedtier.common.architectures import Factory
from fedtier.common.briefing import Briefings
from fedtier.common.protocol import Reply, Request, pack, squeeze, unpack
from fedtier.common.status import Node
from fedtier.common.threads import one_thread_per_operation
from fedtier.edge.node import Edge
from fedtier.link.child import Child, Place, as_child
from fedtier.link.farewell import Farewell
from fedtier.link.frames import Notice, Report
from fedtier.link.hub import Hub
from fedtier.link.line import Parcel
from fedtier.link.muster import TICK, Muster, Rules
from fedtier.link.poll import Poll, drive
from fedtier.link.uplink import PATIENCE
from fedtier.link.vitals import Vitals

REPORT_EVERY = 30.0  # seconds, while a run goes on and nothing but the times of contact changes


class _SupersededError(Exception):
    """The server has moved on from the request in hand."""


class EdgeService:
    def __init__(self, child: Child, hub: Hub, own: Factory | None) -> None:
        self._child, self._hub, self._own = child, hub, own
        self._notice: Notice | None = None
        self._in_hand: Parcel | None = None
        self._reported: tuple[float, str, object] = (0.0, "", None)  # when, the pause, and the rest
        self._looked = 0.0
        self._load()

    def _load(self) -> None:
        store = self._child.store
        self._muster = self._child.vitals.muster = Muster(self._hub, store, self._pulse)
        self._edge = Edge(self._child.place.name, self._muster.roster, store, Briefings(self._own))
        self._farewell: Farewell | None = None

    def serve(self) -> None:
        child = self._child
        while True:
            self._follow()
            if (request := child.uplink.request) and child.uplink.notice is self._notice:
                self._farewell, self._in_hand = None, request
                self._hub.withdraw()
                with suppress(_SupersededError):
                    child.answer(request, self._respond)
                request = self._in_hand = None
                continue
            if self._hand_out() and not child.place.stay:
                return
            self._muster.wait()

    def _follow(self) -> None:
        """Take up the server's latest notice: a new run starts from nothing."""
        notice = self._child.uplink.notice
        if notice is None or notice is self._notice:
            return
        if self._child.join(notice.run):
            self._hub.withdraw()
            self._load()
        self._heed(notice)

    def _heed(self, notice: Notice) -> None:
        self._notice = notice
        self._hub.revoke(frozenset(notice.revoked))
        self._hub.announce(msgspec.structs.replace(notice, revoked=()))
        self._child.store.put("revoked", pack(notice.revoked))
        self._child.store.commit()

    def _respond(self, request: Request) -> Reply:
        if request.run != self._child.run:  # left in hand by the last run's server; nothing of it may enter this one
            return Reply(request.turn, "failed", reason="that run is over")

        def complete(poll: Poll) -> None:
            assert self._notice, "a parent's notice comes before its requests"
            self._muster.complete(poll, Rules(self._notice.deadline, self._notice.quorum))
            self._report()

        return drive(self._edge.reply(request), complete)

    def _hand_out(self) -> bool:
        """Serve the final model, if there is one. True when nothing is left to do."""
        child, final = self._child, self._child.uplink.holds
        if final is None or (self._notice and not self._notice.ended):
            return False
        if self._farewell is None:
            children, weights = self._edge.final()
            self._farewell = Farewell(self._muster, children, child.store, final, weights)
        self._farewell.serve()
        if not child.over():
            return False
        if self._notice is None:  # the server has gone, so it falls to this edge to say that the run is over
            self._hub.announce(Notice(*final, deadline=None, quorum=1.0))
        return not child.place.stay and self._farewell.done((self._notice and self._notice.deadline) or PATIENCE)

    def _pulse(self) -> None:
        uplink = self._child.uplink
        uplink.check()
        if self._in_hand:
            notice = uplink.notice
            if uplink.request is not self._in_hand or (notice and notice.run != self._child.run):
                raise _SupersededError
            if notice and notice is not self._notice:
                self._heed(notice)
        self._report()

    def _report(self) -> None:
        """Tell the server what has changed. The start and the end of a pause go at once."""
        now, muster, (sent, paused, told) = time.monotonic(), self._muster, self._reported
        if not self._notice or (now - self._looked < TICK * 2 and bool(muster.paused) == bool(paused)):
            return
        self._looked, nodes = now, muster.nodes()
        news = (self._child.run, len(muster.roster), [(n.name, n.connected, n.doubled, n.problem) for n in nodes])
        if (muster.paused, news) != (paused, told) or (now - sent > REPORT_EVERY and not self._notice.ended):
            aged: list[Node] = [
                msgspec.structs.replace(n, last_contact=max(0, round(time.time() - n.last_contact))) for n in nodes
            ]
            self._child.uplink.tell(Report(self._child.run, len(muster.roster), muster.paused, squeeze(pack(aged))))
            self._reported = (now, muster.paused, news)


def serve_edge(place: Place, listen: str, own: Factory | None, vitals: Vitals) -> None:
    """Until the run is over and its devices have the final model, or for good with `stay`."""
    with as_child(place, vitals) as child:
        revoked = unpack(child.store.get("revoked") or pack([]), frozenset[str])
        with Hub(listen, place.credentials, "client", child.changed, revoked) as hub, one_thread_per_operation():
            EdgeService(child, hub, own).serve()
