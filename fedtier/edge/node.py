"""An edge as its server sees it: one request in, one update out, and edge rounds in between."""

from collections.abc import Mapping

import msgspec

from fedtier.common.aggregation import State
from fedtier.common.briefing import Briefing, Briefings
from fedtier.common.codec import encode
from fedtier.common.inbox import Inbox, Order
from fedtier.common.protocol import Reply, Request, pack, pack_verdicts, unpack
from fedtier.common.store import Store
from fedtier.common.update import difference, sparse
from fedtier.common.verdicts import Verdict
from fedtier.edge.strategy import EdgeStrategy
from fedtier.link.children import OurChildren
from fedtier.link.messages import Exchange


class Edge:
    def __init__(self, name: str, roster: Mapping[str, int], store: Store, briefings: Briefings) -> None:
        self.name, self._roster, self._store = name, roster, store
        self._inbox = Inbox(store, briefings)
        self._current: tuple[Briefing, EdgeStrategy] | None = None

    def respond(self, request: bytes) -> Exchange[bytes]:
        order = self._inbox.open(unpack(request, Request))
        return pack(order if isinstance(order, Reply) else (yield from self._rounds(order)))

    def _rounds(self, order: Order) -> Exchange[Reply]:
        strategy, settings = self._strategy(order.briefing), order.briefing.settings
        strategy.state = State(order.weights)
        verdicts: list[Verdict] = []
        examples = 0
        for edge_round in range(1, settings.edge.rounds + 1):
            outcome = yield from strategy.round((order.turn[0], edge_round), self._roster)
            verdicts += [msgspec.structs.replace(verdict, edge_round=edge_round) for verdict in outcome.verdicts]
            examples += outcome.examples
        strategy.save(self._store, weights=False)

        report = pack_verdicts(verdicts)
        if not settings.edge.steps and all(verdict.verdict != "kept" for verdict in verdicts):
            return Reply(order.turn, "abstained", reason="no usable update", verdicts=report)
        update = difference(strategy.state.weights, order.weights)
        encoded = encode(sparse(update) if settings.client.l1 else update, order.briefing.model.layout)
        return Reply(order.turn, "update", memoryview(encoded), min(examples, 2**53), verdicts=report)

    def _strategy(self, briefing: Briefing) -> EdgeStrategy:
        if self._current is None or self._current[0] is not briefing:
            children = OurChildren(briefing, edges=False)
            strategy = EdgeStrategy(
                self.name, briefing.settings, briefing.model, briefing.shared, briefing.held, children
            )
            strategy.restore(self._store)
            self._current = briefing, strategy
        return self._current[1]
