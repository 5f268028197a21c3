"""A parent's side of the protocol: what each child must be sent, and what its reply amounts to."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from flwr.app import Message, RecordDict

from fedtier.common.aggregation import Turn
from fedtier.common.briefing import Briefing, frozen_bytes
from fedtier.common.codec import decode, dense_size, encode_weights
from fedtier.common.errors import MalformedError
from fedtier.common.protocol import Reply, Request, pack, unpack, unpack_verdicts
from fedtier.common.store import Store
from fedtier.common.update import Update, Weights
from fedtier.common.verdicts import Kind, Verdict
from fedtier.link.messages import body_of, record

ENVELOPE = 1 << 12
MAX_VERDICTS = 1 << 22  # compressed


@dataclass(frozen=True)
class Answer:
    """An update, or else the verdict on a child that sent none to use."""

    update: Update | None = None
    examples: int = 0
    verdict: Kind = "kept"
    reason: str = ""
    below: Sequence[Verdict] = ()  # an edge's verdicts on its devices


class Children(Protocol):
    reply_limit: int  # bytes that no honest reply exceeds

    def begin(self, turn: Turn, weights: Weights, *, final: bool = False) -> None:
        """Start a round in which `weights` are handed out: to train on, or to keep."""

    def request(self, name: str) -> RecordDict: ...

    def read(self, name: str, reply: Message) -> Answer | None:
        """None: the child must be asked again. Raises MalformedError."""

    def save(self, store: Store) -> None: ...

    def restore(self, store: Store) -> None: ...


class OurChildren:
    """Edges, or devices, that run fedtier."""

    def __init__(self, briefing: Briefing, *, edges: bool) -> None:
        self._briefing, self._edges = briefing, edges
        self.reply_limit = dense_size(briefing.model.layout) + (MAX_VERDICTS if edges else 0) + ENVELOPE
        self._briefed: set[str] = set()
        self._unfrozen: set[str] = set()  # those that said they lack the frozen weights
        self._requests: dict[tuple[bool, bool], RecordDict] = {}

    def begin(self, turn: Turn, weights: Weights, *, final: bool = False) -> None:
        self._turn, self._model = turn, encode_weights(weights, self._briefing.model.layout)
        self._final, self._requests = final, {}

    def request(self, name: str) -> RecordDict:
        """Children that need the same are sent the same bytes."""
        briefing, needs = self._briefing, (name not in self._briefed, name in self._unfrozen)
        if needs not in self._requests:
            brief = (briefing.for_edges if self._edges else briefing.for_devices) if needs[0] else None
            frozen = memoryview(frozen_bytes(briefing.model)) if needs[1] else None
            self._requests[needs] = record(
                pack(Request(briefing.run, self._turn, memoryview(self._model), self._final, brief, frozen))
            )
        # Taken as delivered, or a child too slow for its first deadline would be sent it all in every round.
        self._briefed.add(name)
        self._unfrozen.discard(name)
        return self._requests[needs]

    def read(self, name: str, reply: Message) -> Answer | None:
        said = unpack(body_of(reply), Reply)
        if said.turn != self._turn:
            raise MalformedError(f"it answers round {said.turn}, not {self._turn}")
        if said.kind == "lacks" and said.reason == "brief":
            self._briefed.discard(name)
            return None
        if said.kind == "lacks":
            self._unfrozen.add(name)
            return None
        below = unpack_verdicts(said.verdicts) if self._edges and said.verdicts else ()
        if said.kind != "update":
            return Answer(verdict="failed" if said.kind == "failed" else "abstained", reason=said.reason, below=below)
        try:
            return Answer(decode(said.update or b"", self._briefing.model.layout), said.examples, below=below)
        except MalformedError as error:
            return Answer(verdict="malformed", reason=str(error), below=below)

    def save(self, store: Store) -> None:
        store.put("briefed", pack(sorted(self._briefed)))

    def restore(self, store: Store) -> None:
        self._briefed = set(unpack(store.get("briefed") or pack([]), list[str]))
