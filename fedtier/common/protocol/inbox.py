"""A child's side of the way down: from a request to the run set-up and the model that it means."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from fedtier.common.compression.serialising import decode, decode_weights
from fedtier.common.compression.update import Weights
from fedtier.common.errors import MalformedError
from fedtier.common.protocol.feed import digest_of_weights
from fedtier.common.protocol.messages import Lack, Query, Reply, Request, RoundId, Route, Unused, pack, unpack
from fedtier.common.protocol.run_setup import Known, RunSetup, RunSetups
from fedtier.common.runtime.arrays import copied
from fedtier.common.storage.spill import evict
from fedtier.common.storage.store import ChildKey, Store

Cached = Literal["lasting", "passing"]  # the models that a child keeps


@dataclass(frozen=True)
class TrainInstruction:
    """A request whose run set-up and weights have been resolved."""

    setup: RunSetup
    round_id: RoundId
    weights: Weights
    final: bool = False
    run: str = ""
    route: Route = field(default_factory=Route)
    unused: Unused | None = None
    lr_factor: float = 1.0
    query: Query | None = None
    threshold: float | None = None


class Inbox:
    """Keeps in the store what travels only once: the run set-up, frozen weights, and the base model."""

    def __init__(self, store: Store, setups: RunSetups) -> None:
        self._store, self._setups = store, setups
        self._run = ""
        self._setup: RunSetup | None = None

    def open(self, request: Request) -> TrainInstruction | Reply:
        """The instruction, or the reply that asks for what this node lacks."""
        setup = self._set_up(request)
        if isinstance(setup, Reply):
            return setup
        if setup.way_down:
            try:
                weights = self._followed(request, setup)
            except MalformedError:
                if request.model and not self._store.get(ChildKey.CACHED):  # then no cached model is to blame
                    raise
                self._store.put(ChildKey.CACHED, None)
                return Reply(request.round_id, "lacks", reason=Lack.MODEL)
            if isinstance(weights, Reply):
                return weights
        else:
            weights = setup.known(
                request.route.digest, lambda: decode_weights(request.model, setup.model.layout)
            ).weights
        return TrainInstruction(
            setup,
            request.round_id,
            weights,
            request.final,
            request.run,
            request.route,
            request.unused,
            request.lr_factor,
            request.query,
            request.threshold,
        )

    def _set_up(self, request: Request) -> RunSetup | Reply:
        store = self._store
        if self._setup is None or self._run != request.run:
            setup_message = request.setup_message or (
                store.get(ChildKey.SETUP) if store.get(ChildKey.RUN) == request.run.encode() else None
            )
            if setup_message is None:
                return Reply(request.round_id, "lacks", reason=Lack.SETUP)
            frozen = bytes(request.frozen) if request.frozen else None
            evict()
            try:
                self._setup = self._setups.open(setup_message, frozen or store.get(ChildKey.FROZEN))
                self._run = request.run
            except MalformedError:
                if request.setup_message and (frozen or not store.get(ChildKey.FROZEN)):
                    raise  # the request is at fault, since nothing from the store was used
                store.put(ChildKey.SETUP, None)
                store.put(ChildKey.FROZEN, None)
                return Reply(request.round_id, "lacks", reason=Lack.SETUP)
            if request.setup_message:
                store.put(ChildKey.RUN, request.run.encode())
                store.put(ChildKey.SETUP, setup_message)
            if frozen and self._setup:
                store.put(ChildKey.FROZEN, frozen)
        return self._setup or Reply(request.round_id, "lacks", reason=Lack.FROZEN)

    def _followed(self, request: Request, setup: RunSetup) -> Weights | Reply:
        """The parent's weights, proved by their digest, from a model that this node holds and the changes since."""
        route, layout = request.route, setup.model.layout
        cached = unpack(self._store.get(ChildKey.CACHED) or pack({}), dict[Cached, bytes])
        anchor = route.anchor or route.digest
        start, changes, lasting = route.base or route.digest, route.changes, route.lasting
        if route.digest in cached.values():  # a request that comes again
            start, changes, lasting = route.digest, (), 0
        elif lasting and anchor in cached.values():
            start, changes, lasting = anchor, changes[lasting:], 0
        have = (*cached.values(), setup.initial_digest)
        if start not in have and not request.model:
            return Reply(request.round_id, "lacks", reason=Lack.MODEL, holds=have)

        def at_start() -> Weights:
            if start == setup.initial_digest:
                return setup.model.initial
            key = next((key for key, digest in cached.items() if digest == start), None)
            return decode_weights(self._store.get(ChildKey(f"held/{key}")) or b"" if key else request.model, layout)

        def after(digest: bytes, steps: Sequence[bytes]) -> Known:
            def make() -> Weights:
                base = at_start()
                parameters, buffers = copied(base.parameters) if steps else base.parameters, base.buffers
                for step in steps:
                    change = decode(step, layout)
                    parameters, buffers = change.add_to(parameters), change.buffers
                if digest_of_weights(weights := Weights(parameters, buffers)) != digest:
                    raise MalformedError("the weights do not match their digest")
                return weights

            return setup.known(digest, make)

        if request.query:  # training may go on from the models that are kept now
            return after(route.digest, changes).weights
        keep: dict[Cached, Known] = {}
        if cached.get("lasting") != anchor and (lasting or start == anchor):
            keep["lasting"] = after(anchor, changes[:lasting])
        reached = after(route.digest, changes)
        if route.anchor and request.round_id.edge < setup.settings.edge.rounds:  # a later edge round may build on it
            keep["passing"] = reached
        for key, known in keep.items():
            self._store.put(ChildKey(f"held/{key}"), known.encoded)
            self._store.put(ChildKey.CACHED, pack(cached := cached | {key: known.digest}))
        return reached.weights
