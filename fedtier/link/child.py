"""What a deployed edge and a deployed device have in common: a state folder, a parent, and answering once."""

import logging
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from fedtier.common.errors import InputError, MalformedError, UnfitError
from fedtier.common.protocol import Reply, Request, pack, unpack
from fedtier.common.status import Role
from fedtier.common.store import Checkpoint
from fedtier.link.credentials import Credentials
from fedtier.link.frames import Holds
from fedtier.link.line import Parcel
from fedtier.link.uplink import PATIENCE, Uplink

log = logging.getLogger(__name__)
STATE = "state.sqlite"
_LASTING = ("frozen", "parent", "revoked", "past")  # what a node keeps from one run to the next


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
    def __init__(self, place: Place, store: Checkpoint, uplink: Uplink, changed: threading.Event) -> None:
        self.place, self.store, self.uplink, self.changed = place, store, uplink, changed
        self.run = (store.get("run") or b"").decode()

    def join(self, run: str) -> bool:
        """Whether the run is new to this node. If so, nothing is left of the last."""
        if run == self.run:
            return False
        log.info("joining run %s", run)
        self.store.put("past", pack([*self._past()[-99:], self.run]))
        self.store.clear(keep=_LASTING)
        self.store.put("run", run.encode())
        self.store.commit()
        self.run, self.uplink.holds = run, None
        return True

    def _past(self) -> list[str]:
        return unpack(self.store.get("past") or pack([]), list[str])

    def answer(self, parcel: Parcel, respond: Callable[[Request], Reply]) -> None:
        """Reply to a request. What it changes is committed with the reply, so that a repeat changes nothing more."""
        request = None
        try:
            request = unpack(parcel.body, Request)
            body = self._once(request, respond)
        except MalformedError as error:
            log.warning("refused a request: %r", str(error))
            body = pack(Reply(request.turn if request else (0, 0), "failed", reason=f"bad request: {error!s:.500}"))
        except InputError as error:
            # Most messages can quote this node's files, so they stay here.
            reason = (
                str(error)[:1000]
                if isinstance(error, UnfitError)
                else "its model or data does not fit the run; its own log says why"
            )
            self.uplink.reply(parcel, pack(Reply(request.turn if request else (0, 0), "failed", reason=reason)))
            if not self.place.stay:
                raise
            log.warning("staying out of this round: %s", error)
            return
        self.uplink.reply(parcel, body)

    def _once(self, request: Request, respond: Callable[[Request], Reply]) -> bytes:
        asked = pack((request.run, request.turn, request.final, request.route.digest))
        if self.store.get("asked") == asked and (body := self.store.get("reply")):
            return body
        if request.final and request.run != self.run and request.run in self._past():
            return pack(Reply(request.turn, "failed", reason="it has gone on to a later run"))
        reply = respond(request)
        body, final = pack(reply), (request.run, request.turn[0]) if reply.kind == "stored" else None
        if reply.kind != "lacks":
            self.store.put("asked", asked)
            self.store.put("reply", body)
            self.store.put("holds", final and pack(final))
        self.store.put("parent", self.uplink.parent.encode())
        self.store.commit()
        if final:
            self.uplink.tell(Holds(final))
        elif reply.kind != "lacks":
            self.uplink.holds = None
        return body

    def over(self) -> bool:
        """Whether this node has the final model, and its parent has no later run or is no longer there to ask."""
        holds, notice = self.uplink.holds, self.uplink.notice
        return holds is not None and (holds == (notice.run, notice.ended) if notice else self.uplink.away > PATIENCE)


@contextmanager
def as_child(place: Place) -> Iterator[Child]:
    try:
        place.state.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"--state {place.state}: {error.strerror}. Choose a folder that can be written.") from None
    store, changed = Checkpoint(place.state / STATE), threading.Event()
    try:
        uplink = Uplink(place.name, place.role, place.parents, place.credentials, changed)
        if (last := (store.get("parent") or b"").decode()) in place.parents:
            uplink.parent = last
        if holds := store.get("holds"):
            uplink.holds = unpack(holds, tuple[str, int])
            if not place.stay:
                log.info(
                    "run %s is over for this node, which waits %.0f s for word of another; with --stay, for good",
                    uplink.holds[0],
                    PATIENCE,
                )
        with uplink:
            yield Child(place, store, uplink, changed)
    finally:
        store.close()
