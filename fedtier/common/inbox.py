"""A child's side of the way down: from a request to the briefing and the model that it means."""

from dataclasses import dataclass

from fedtier.common.aggregation import Turn
from fedtier.common.briefing import Briefing, Briefings
from fedtier.common.codec import decode_weights
from fedtier.common.protocol import Reply, Request
from fedtier.common.store import Store
from fedtier.common.update import Weights


@dataclass(frozen=True)
class Order:
    """A request, understood."""

    briefing: Briefing
    turn: Turn
    weights: Weights
    final: bool


class Inbox:
    """Keeps in the store what travels only once."""

    def __init__(self, store: Store, briefings: Briefings) -> None:
        self._store, self._briefings = store, briefings
        self._briefing: Briefing | None = None

    def open(self, request: Request) -> Order | Reply:
        """The order, or the reply that asks for what this node lacks."""
        if self._briefing is None or self._briefing.run != request.run:
            brief = request.brief or (
                self._store.get("brief") if self._store.get("run") == request.run.encode() else None
            )
            if brief is None:
                return Reply(request.turn, "lacks", reason="brief")
            frozen = bytes(request.frozen) if request.frozen else None
            self._briefing = self._briefings.open(brief, frozen or self._store.get("frozen"))
            self._store.put("run", request.run.encode())
            self._store.put("brief", brief)
            if frozen and self._briefing:
                self._store.put("frozen", frozen)
            if self._briefing is None:
                return Reply(request.turn, "lacks", reason="frozen")
        return Order(
            self._briefing, request.turn, decode_weights(request.model, self._briefing.model.layout), request.final
        )
