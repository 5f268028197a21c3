"""A child's side of the way down: from a request to the briefing and the model that it means."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from fedtier.common.compression.codec import decode, decode_weights
from fedtier.common.compression.update import Weights
from fedtier.common.errors import MalformedError
from fedtier.common.protocol.feed import digest_of_weights
from fedtier.common.protocol.messages import Reply, Request, Route, Turn, Unused, pack, unpack
from fedtier.common.protocol.run_setup import Briefing, Briefings, Known
from fedtier.common.storage.store import ChildKey, Store

Held = Literal["lasting", "passing"]  # the models that a child keeps


@dataclass(frozen=True)
class Order:
    """A request, understood."""

    briefing: Briefing
    turn: Turn
    weights: Weights
    final: bool = False
    run: str = ""
    route: Route = field(default_factory=Route)
    unused: Unused | None = None


class Inbox:
    """Keeps in the store what travels only once: the brief, frozen weights, and the model that changes build on."""

    def __init__(self, store: Store, briefings: Briefings) -> None:
        self._store, self._briefings = store, briefings
        self._run = ""
        self._briefing: Briefing | None = None

    def open(self, request: Request) -> Order | Reply:
        """The order, or the reply that asks for what this node lacks."""
        briefing = self._briefed(request)
        if isinstance(briefing, Reply):
            return briefing
        if briefing.way_down:
            try:
                weights = self._followed(request, briefing)
            except MalformedError:
                if request.model and not self._store.get(ChildKey.HELD):  # then nothing held is to blame
                    raise
                self._store.put(ChildKey.HELD, None)
                return Reply(request.turn, "lacks", reason="model")
            if isinstance(weights, Reply):
                return weights
        else:
            weights = briefing.known(
                request.route.digest, lambda: decode_weights(request.model, briefing.model.layout)
            ).weights
        return Order(briefing, request.turn, weights, request.final, request.run, request.route, request.unused)

    def _briefed(self, request: Request) -> Briefing | Reply:
        store = self._store
        if self._briefing is None or self._run != request.run:
            brief = request.brief or (
                store.get(ChildKey.BRIEF) if store.get(ChildKey.RUN) == request.run.encode() else None
            )
            if brief is None:
                return Reply(request.turn, "lacks", reason="brief")
            frozen = bytes(request.frozen) if request.frozen else None
            try:
                self._briefing = self._briefings.open(brief, frozen or store.get(ChildKey.FROZEN))
                self._run = request.run
            except MalformedError:
                if request.brief and (frozen or not store.get(ChildKey.FROZEN)):  # then nothing stored is to blame
                    raise
                store.put(ChildKey.BRIEF, None)
                store.put(ChildKey.FROZEN, None)
                return Reply(request.turn, "lacks", reason="brief")
            if request.brief:
                store.put(ChildKey.RUN, request.run.encode())
                store.put(ChildKey.BRIEF, brief)
            if frozen and self._briefing:
                store.put(ChildKey.FROZEN, frozen)
        return self._briefing or Reply(request.turn, "lacks", reason="frozen")

    def _followed(self, request: Request, briefing: Briefing) -> Weights | Reply:
        """The parent's weights, proved by their digest, from a model that this node holds and the changes since."""
        route, layout = request.route, briefing.model.layout
        held = unpack(self._store.get(ChildKey.HELD) or pack({}), dict[Held, bytes])
        anchor = route.anchor or route.digest
        start, changes, lasting = route.base or route.digest, route.changes, route.lasting
        if route.digest in held.values():  # a request that comes again
            start, changes, lasting = route.digest, (), 0
        elif lasting and anchor in held.values():
            start, changes, lasting = anchor, changes[lasting:], 0
        have = (*held.values(), briefing.initial_digest)
        if start not in have and not request.model:
            return Reply(request.turn, "lacks", reason="model", holds=have)

        def at_start() -> Weights:
            if start == briefing.initial_digest:
                return briefing.model.initial
            key = next((key for key, digest in held.items() if digest == start), None)
            return decode_weights(self._store.get(ChildKey(f"held/{key}")) or b"" if key else request.model, layout)

        def after(digest: bytes, steps: Sequence[bytes]) -> Known:
            def make() -> Weights:
                base = at_start()
                parameters, buffers = base.parameters.clone() if steps else base.parameters, base.buffers
                for step in steps:
                    change = decode(step, layout)
                    parameters, buffers = change.add_to(parameters), change.buffers
                if digest_of_weights(weights := Weights(parameters, buffers)) != digest:
                    raise MalformedError("the weights do not match their digest")
                return weights

            return briefing.known(digest, make)

        keep: dict[Held, Known] = {}
        if held.get("lasting") != anchor and (lasting or start == anchor):
            keep["lasting"] = after(anchor, changes[:lasting])
        reached = after(route.digest, changes)
        if route.anchor and request.turn[1] < briefing.settings.edge.rounds:  # a later edge round may build on it
            keep["passing"] = reached
        for key, known in keep.items():
            self._store.put(ChildKey(f"held/{key}"), known.encoded)
            self._store.put(ChildKey.HELD, pack(held := held | {key: known.digest}))
        return reached.weights
