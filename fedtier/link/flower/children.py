"""A parent's side of the protocol: what each child must be sent, and what its reply amounts to."""

import copy
import secrets
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Protocol

import msgspec
from flwr.app import Message, RecordDict

from fedtier.common.aggregation.verdicts import Kind, Verdict
from fedtier.common.compression.outbox import received
from fedtier.common.compression.top_k import Rate
from fedtier.common.compression.update import Update, Weights
from fedtier.common.errors import MalformedError
from fedtier.common.privacy.accounting import cost_of_answer
from fedtier.common.protocol.feed import Feed, digest_of_weights
from fedtier.common.protocol.messages import (
    MAX_FIELD,
    Draw,
    Lack,
    Query,
    Reply,
    Request,
    RoundId,
    Unused,
    as_field,
    pack,
    packed_content,
    unpack,
    unpack_verdicts,
)
from fedtier.common.protocol.run_setup import RunSetup, frozen_bytes
from fedtier.common.storage.store import ParentKey, Store
from fedtier.link.flower.messages import record, reply_in
from fedtier.link.grpc.frames import Final

ENVELOPE = 1 << 16  # with room for a client's own metrics
MAX_VERDICTS = 1 << 22  # compressed
MAX_SUMS = 1 << 25  # of the reply to a query
FROZEN_TOO_LARGE = "it lacks the run's frozen weights, and 4 GiB or more cannot be sent. Have its model load them"


@dataclass(frozen=True)
class Answer:
    """An update, or else the verdict on a child that sent none to use."""

    update: Update | None = None
    examples: int = 0
    verdict: Kind = "kept"
    reason: str = ""
    below: Sequence[Verdict] = ()  # an edge's verdicts on its devices
    metrics: Mapping[str, float] = field(default_factory=dict)
    sums: bytes | None = None  # not yet checked
    summand: bytes | None = None  # in place of an update, where updates are summed. Not yet checked


def _without_result(said: Reply, *, edge: bool) -> Answer:
    below = unpack_verdicts(said.verdicts, said.times) if edge and said.verdicts else ()
    return Answer(verdict="failed" if said.kind == "failed" else "abstained", reason=said.reason, below=below)


def answer_to_query(said: Reply, *, edge: bool) -> Answer:
    answer = _without_result(said, edge=edge)
    return Answer(below=answer.below, sums=said.sums) if said.kind == "sums" and said.sums else answer


class Asked(Protocol):
    """Makes a poll's request for each child, and reads the replies."""

    reply_limit: int  # bytes that no honest reply exceeds

    def request(self, name: str) -> RecordDict: ...

    def read(self, name: str, reply: Message) -> Answer | None:
        """None: the child must be asked again. Raises MalformedError."""


class Children(Asked, Protocol):
    way_down: Rate | None  # how far the model's changes are compressed for them

    def begin(self, round_id: RoundId, weights: Weights, lr_factor: float) -> None:
        """Start a round in which `weights` are sent out to train on."""

    def conclude(self, verdicts: Iterable[Verdict], change: bytes | None, weights: Weights) -> None:
        """End the round. On a compressed link, `change` leads the children to `weights`."""

    def save(self, store: Store) -> None: ...

    def restore(self, store: Store) -> None: ...


class _Beliefs(msgspec.Struct):
    """What the parent believes of each child. A child corrects it by saying what it lacks."""

    has_setup: set[str] = msgspec.field(default_factory=set, name="briefed")
    holds: dict[str, tuple[bytes, ...]] = msgspec.field(default_factory=dict)
    unused: dict[str, Unused] = msgspec.field(default_factory=dict)


class OurChildren:
    """Edges, or devices, that run fedtier."""

    def __init__(self, run: str, setup: RunSetup, *, edges: bool) -> None:
        self.run, self.setup, self._edges = run, setup, edges
        self.summed = setup.settings.privacy.is_on and not edges
        self.question: Callable[[str], bytes] = lambda name: b""  # that goes with a child's request for training
        layout = setup.model.layout
        self.reply_limit = layout.wire.dense_size + (MAX_VERDICTS if edges else 0) + ENVELOPE
        self.reply_limit += 32 * len(setup.model.spec.classes) * setup.scores_each_round  # three counts of each
        self._query: Query | None = None
        self.way_down = setup.way_down
        up = setup.from_edges if edges else setup.from_devices
        # Children that keep residuals, or choose their mix of rows, must hear of unused updates.
        self._feedback = not self.summed and (up is not None or bool(setup.settings.client.mix))
        self.feed, self._beliefs = Feed(layout, shrunk=self.way_down is not None), _Beliefs()
        self._lacks_frozen: set[str] = set()
        self._requests: dict[Hashable, RecordDict] = {}

    def begin(self, round_id: RoundId, weights: Weights, lr_factor: float) -> None:
        self._round_id, self._lr_factor, self._requests = round_id, lr_factor, {}
        self._final, self._file = False, ""
        self._threshold: float | None = None
        self._draw, privacy = None, self.setup.settings.privacy
        if self.summed and privacy.epsilon and privacy.trust == "parent":
            self._draw = Draw(cost_of_answer(privacy), secrets.token_bytes(16 if round_id.edge else 0))
        if not self.way_down or not self.feed.tip:
            self.feed.follow(b"", (), digest_of_weights(weights), weights)
        elif self.feed.anchor == self.feed.tip:
            self.feed.resume(weights)

    def prepare_delivery(self, final: Final, weights: Weights, threshold: float | None) -> None:
        """Have the children keep `weights` as the run's model."""
        self.begin(RoundId(final.rounds), weights, 1.0)
        self._final, self._file, self._threshold = True, final.file, threshold

    def for_query(
        self, query: Query, round_id: RoundId, weights: Weights, base: bytes, changes: Sequence[bytes]
    ) -> "OurChildren":
        """A copy that asks about `weights`, to which `changes` lead from `base`. This one stays as it is."""
        other = copy.copy(self)
        other.feed, other._beliefs, other._lacks_frozen = self.feed.copy(), copy.deepcopy(self._beliefs), set()
        other._query, other.reply_limit = query, MAX_SUMS
        other.feed.follow(base, changes, digest_of_weights(weights), weights)
        other.begin(round_id, weights, 1.0)
        return other

    def request(self, name: str) -> RecordDict:
        """Children that need the same are sent the same bytes."""
        setup, beliefs = self.setup, self._beliefs
        # A newcomer is taken to have built the first model from the seed.
        holds = beliefs.holds.get(name, (self.feed.first,)) if self.way_down else ()
        question = b"" if self._query or self._final else self.question(name)
        lacks_setup, lacks_frozen = name not in beliefs.has_setup, name in self._lacks_frozen
        needs = (lacks_setup, lacks_frozen, holds, unused := beliefs.unused.get(name), question)
        if needs not in self._requests:
            setup_message = (setup.for_edges if self._edges else setup.for_devices) if lacks_setup else None
            frozen = as_field(frozen_bytes(setup.model)) if lacks_frozen else None
            way = self.feed.delivery(holds)
            model = as_field(way.model)
            request = Request(
                self.run,
                self._round_id,
                model,
                self._final,
                setup_message,
                frozen,
                way.route,
                unused,
                self._file,
                self._lr_factor,
                self._query,
                question,
                self._threshold,
                self._draw,
            )
            self._requests[needs] = record(packed_content(request))
        # Taken as delivered, or a child too slow for its first deadline would be sent it all in every round.
        beliefs.has_setup.add(name)
        self._lacks_frozen.discard(name)
        return self._requests[needs]

    def forget_requests(self) -> None:
        """Once nobody is left to ask. Each may hold a whole model."""
        self._requests = {}

    def read(self, name: str, reply: Message) -> Answer | None:
        said = reply_in(reply)
        if said.round_id != self._round_id:
            raise MalformedError(f"it answers round {said.round_id}, not {self._round_id}")
        if said.kind == "lacks":
            if said.reason == Lack.SETUP:
                self._beliefs.has_setup.discard(name)
            elif said.reason == Lack.FROZEN:
                if self.setup.frozen_size > MAX_FIELD:
                    return Answer(verdict="failed", reason=FROZEN_TOO_LARGE)
                self._lacks_frozen.add(name)
            else:
                self._beliefs.holds[name] = said.holds
            return None
        if self._query:
            return answer_to_query(said, edge=self._edges)
        if self.way_down and said.kind != "failed":
            self._beliefs.holds[name] = tuple(dict.fromkeys([self.feed.anchor, self.feed.tip]))
        answer = replace(_without_result(said, edge=self._edges), sums=said.sums)
        if said.kind != "update":
            return answer
        if self.summed:
            return Answer(summand=bytes(said.update or b""))
        try:
            update = received(said, self.setup.model.layout)
            return Answer(update, said.examples, below=answer.below, metrics=said.all_metrics(), sums=said.sums)
        except MalformedError as error:
            return Answer(verdict="malformed", reason=str(error), below=answer.below)

    def conclude(self, verdicts: Iterable[Verdict], change: bytes | None, weights: Weights) -> None:
        unused = self._beliefs.unused
        if self._feedback:
            for verdict in verdicts:
                if verdict.verdict in ("missing", "failed"):
                    unused.setdefault(verdict.node, Unused(self._round_id, rejected=False))
                elif verdict.verdict in ("rejected", "malformed"):
                    unused[verdict.node] = Unused(self._round_id, rejected=True)
                else:
                    unused.pop(verdict.node, None)
        if change and self._round_id.edge:
            self.feed.extend(change, weights)
        elif change:
            self.feed.follow(self.feed.anchor, [change], digest_of_weights(weights), weights)
        elif not self.way_down:
            self.feed.release()

    def save(self, store: Store) -> None:
        store.put(ParentKey.CHILDREN, pack(self._beliefs))
        self.feed.save(store)

    def restore(self, store: Store) -> None:
        self._beliefs = unpack(store.get(ParentKey.CHILDREN) or pack(_Beliefs()), _Beliefs)
        self.feed.restore(store)
