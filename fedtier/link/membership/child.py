"""What a deployed edge and a deployed device have in common: a state folder, a parent, and repeatable replies."""

import logging
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from fedtier.common.errors import InputError, MalformedError, UnfitError
from fedtier.common.protocol.messages import Reply, Request, RoundId, pack, packed_content, unpack, unpack_verdicts
from fedtier.common.storage.content import Content, contiguous
from fedtier.common.storage.names import NodeKey
from fedtier.common.storage.spill import spilling_to
from fedtier.common.storage.status import Role
from fedtier.common.storage.store import Checkpoint, ChildKey
from fedtier.link.grpc.client import PATIENCE, LinkClient
from fedtier.link.grpc.connection import Payload
from fedtier.link.grpc.frames import Final, Holds
from fedtier.link.monitoring.vitals import Vitals
from fedtier.link.pki.credentials import Credentials

log = logging.getLogger(__name__)
STATE_FILE = "state.sqlite"
BULK_REPLY = 1 << 22  # bytes, from which the reply is most of what a commit writes
# What a node keeps from one run to the next.
_LASTING = (ChildKey.FROZEN, NodeKey.PARENT, NodeKey.REVOKED, NodeKey.LAST_HEARD, NodeKey.INSTALLED)
# Most of what a device would write in a round. It checks these models by their digests, and after a crash asks its
# parent for them. An edge cannot: it passes the final model on when its own parent has gone.
_DEVICE_CACHE = (ChildKey.CACHED, ChildKey.LASTING, ChildKey.PASSING)


@dataclass(frozen=True)
class Place:
    """Who a node is and whom it dials."""

    name: str
    role: Role
    state: Path
    parents: Sequence[str]
    credentials: Credentials | None
    stay: bool = False


class Child:
    def __init__(
        self, place: Place, store: Checkpoint, link: LinkClient, changed: threading.Event, vitals: Vitals
    ) -> None:
        self.place, self.store, self.link, self.changed = place, store, link, changed
        self.vitals, vitals.link = vitals, link
        self.run = (store.get(ChildKey.RUN) or b"").decode()
        self._reported = Holds(link.holds)

    def join(self, run: str) -> bool:
        """Returns whether the run is new to this node. If so, the state of the last run is cleared."""
        if run == self.run:
            return False
        log.info("joining run %s", run, extra={"run": run})
        self.store.clear(keep=_LASTING)
        self.store.put(ChildKey.RUN, run.encode())
        self.hold(None)
        self.run, self.vitals.round = run, 0
        return True

    def hold(self, final: Final | None) -> None:
        """Commit how the run has ended for this node, and tell its parent. None: it has not, or the model is lost."""
        self.store.put(NodeKey.ENDING, pack(final) if final else None)
        self.store.commit()
        if (holds := Holds(final, self.link.model)) != self._reported:
            self._reported = holds
            self.link.tell(holds)

    def note_withheld(self) -> None:
        """Store the ending if the parent's notice says that the run's model is withheld."""
        final = self.link.notice and self.link.notice.ended
        if final and final.withheld and final != self.link.holds and not self._outdated():
            log.warning("run %s is over, and the server has withheld its model. Devices keep theirs", final.run)
            self._note_parent()
            self.hold(final)

    def _note_parent(self) -> None:
        self.store.put(NodeKey.PARENT, self.link.parent.encode())
        if notice := self.link.notice:
            self.store.put(NodeKey.LAST_HEARD, pack((self.link.notice_from, notice.issued)))

    def _outdated(self) -> bool:
        """Whether this device has moved to an edge that last heard from the server before its earlier edge did."""
        heard, notice = self.store.get(NodeKey.LAST_HEARD), self.link.notice
        if not heard or not notice or self.place.role != "client":
            return False
        parent, issued = unpack(heard, tuple[str, float])
        return parent != self.link.notice_from and notice.issued < issued

    def answer(self, payload: Payload, respond: Callable[[Request], Reply]) -> None:
        """Reply to a request. What it changes is committed with the reply, so that a repeat changes nothing more."""
        request = None
        try:
            request = unpack(contiguous(payload.body), Request)
            body = self._reply_once(request, respond)
        except MalformedError as error:
            log.warning("refused a request: %r", str(error))
            self.vitals.replied("failed")
            body = _failure(request, f"bad request: {error!s:.500}")
        except InputError as error:
            # Most errors can quote this node's files, so their text is not sent to the parent.
            reason = (
                str(error)[:1000]
                if isinstance(error, UnfitError)
                else "its model or data does not fit the run; its own log says why"
            )
            self.link.reply(payload, _failure(request, reason))
            self.vitals.replied("failed")
            if not self.place.stay:
                raise
            log.warning("staying out of this round: %s", error)
            return
        self.link.reply(payload, body)

    def _reply_once(self, request: Request, respond: Callable[[Request], Reply]) -> Content:
        asked = pack((request.run, request.round_id, request.final, request.route.digest))
        asked += pack((request.query, request.question)) if request.query else b""
        asked += pack(request.draw) if request.draw else b""
        # A final model that comes again is stored again, for its file may have been lost.
        if (
            not request.final
            and self.store.get(NodeKey.LAST_REQUEST) == asked
            and (stored := self.store.get(NodeKey.LAST_REPLY))
        ):
            return stored
        if request.final and self._outdated():
            return _failure(request, "it has had a later notice from the server than this parent has")
        began, reply = time.monotonic(), respond(request)
        body, worked = packed_content(reply), reply.kind not in ("lacks", "failed")
        self._note_parent()
        if len(body) >= BULK_REPLY:
            self.store.turn_to_bulk()
        if worked:
            self.store.put(NodeKey.LAST_REQUEST, asked)
            self.store.put(NodeKey.LAST_REPLY, body)
        final = Final(request.run, request.round_id.server, request.file) if reply.kind == "stored" else None
        self.hold(final if worked else self.link.holds)
        self._count(request, reply, time.monotonic() - began)
        return body

    def _count(self, request: Request, reply: Reply, seconds: float) -> None:
        self.vitals.replied(reply.kind)
        if reply.kind in ("update", "abstained") and not request.query:
            fields: dict[str, object] = {"reply": reply.kind, "bytes": len(reply.update or b"")}
            fields |= {"reason": reply.reason} if reply.reason else {}
            fields |= {"edge_round": request.round_id.edge} if request.round_id.edge else {}
            fields |= {"verdicts": self.vitals.judged(unpack_verdicts(reply.verdicts))} if reply.verdicts else {}
            self.vitals.round_done(request.run, request.round_id.server, seconds, **fields)

    def over(self) -> bool:
        """Whether the run has ended for this node, and its parent has no later run or is no longer there to ask."""
        holds, notice = self.link.holds, self.link.notice
        return holds is not None and (holds == notice.ended if notice else self.link.away > PATIENCE)


def _failure(request: Request | None, reason: str) -> bytes:
    return pack(Reply(request.round_id if request else RoundId(0), "failed", reason=reason))


@contextmanager
def as_child(place: Place, vitals: Vitals, check: Callable[[Child], None] = lambda child: None) -> Iterator[Child]:
    """`check` may correct what the node holds before its parent is told."""
    try:
        place.state.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"--state {place.state}: {error.strerror}. Choose a folder that can be written.") from None
    store = Checkpoint(place.state / STATE_FILE, cache=_DEVICE_CACHE if place.role == "client" else ())
    changed = threading.Event()
    try:
        link = LinkClient(place.name, place.role, place.parents, place.credentials, changed)
        if (last := (store.get(NodeKey.PARENT) or b"").decode()) in place.parents:
            link.parent = last
        if holds := store.get(NodeKey.ENDING):
            link.holds = unpack(holds, Final)
        check(child := Child(place, store, link, changed, vitals))
        if link.holds and not place.stay:
            log.info(
                "run %s is over for this node, which waits %.0f s for another; with --stay, for good",
                link.holds.run,
                PATIENCE,
            )
        with spilling_to(place.state), link:
            yield child
    finally:
        store.close()
