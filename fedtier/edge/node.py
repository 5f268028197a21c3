"""An edge as its server sees it: one request in, one update out, and edge rounds in between."""

from collections.abc import Mapping

import msgspec

from fedtier.common.aggregation.steps import State
from fedtier.common.aggregation.verdicts import Verdict
from fedtier.common.compression.outbox import Outbox
from fedtier.common.compression.update import difference
from fedtier.common.protocol.inbox import Inbox, Order
from fedtier.common.protocol.messages import Reply, Request, pack, pack_times, pack_verdicts, unpack
from fedtier.common.protocol.run_setup import Briefing, Briefings
from fedtier.common.storage.store import Store
from fedtier.edge.strategy import EdgeStrategy
from fedtier.link.flower.children import Children, OurChildren
from fedtier.link.flower.poll import Exchange
from fedtier.link.grpc.frames import Final


class Progress(msgspec.Struct):
    """How far an edge has come with one request."""

    server_round: int
    model: bytes  # digest of the one received
    edge_rounds: int = 0
    examples: int = 0
    verdicts: list[Verdict] = []


class Edge:
    def __init__(self, name: str, roster: Mapping[str, int], store: Store, briefings: Briefings) -> None:
        self.name, self._roster, self._store = name, roster, store
        self._inbox = Inbox(store, briefings)
        self._outbox = Outbox(store)
        self._current: tuple[Briefing, EdgeStrategy] | None = None

    def reply(self, request: Request) -> Exchange[Reply]:
        order = self._inbox.open(request)
        if isinstance(order, Reply):
            return order
        if order.final:
            self._store.put("final", pack(msgspec.structs.replace(request, brief=None, frozen=None)))
            return Reply(order.turn, "stored")
        return (yield from self._rounds(order))

    def hand_over(self, final: Final) -> Children:
        """Its devices, ready to be sent the final model that it has stored."""
        order = self._inbox.open(unpack(self._store.get("final") or b"", Request))
        assert isinstance(order, Order), "it was understood when it was stored"
        self._strategy(order)
        self._follow(order)
        self._children.hand_over(final, order.weights)
        return self._children

    def _follow(self, order: Order) -> None:
        route = order.route
        self._children.feed.follow(route.base or route.digest, route.changes, route.digest, order.weights)

    def _rounds(self, order: Order) -> Exchange[Reply]:
        strategy, settings, store = self._strategy(order), order.briefing.settings, self._store
        saved, model = store.get("progress"), order.route.digest
        progress = unpack(saved, Progress) if saved else None
        if progress is None or (progress.server_round, progress.model) != (order.turn[0], model):
            progress, strategy.state = Progress(order.turn[0], model), State(order.weights)
            self._follow(order)
        else:
            strategy.restore(store)
            self._children.feed.resume(order.weights)
        for edge_round in range(progress.edge_rounds + 1, settings.edge.rounds + 1):
            outcome = yield from strategy.round((order.turn[0], edge_round), self._roster)
            progress.edge_rounds, progress.examples = edge_round, min(progress.examples + outcome.examples, 2**53)
            progress.verdicts += [msgspec.structs.replace(v, edge_round=edge_round) for v in outcome.verdicts]
            # Devices remember one reply, so a round must last before the next is asked. The last lasts with ours.
            last = edge_round == settings.edge.rounds
            strategy.save(store, weights=not last)
            store.put("progress", None if last else pack(progress))
            if not last:
                store.commit()

        verdicts = progress.verdicts
        self._outbox.settle(order)
        report, times = pack_verdicts(verdicts), pack_times(verdicts)
        if not settings.edge.steps and all(verdict.verdict != "kept" for verdict in verdicts):
            return Reply(order.turn, "abstained", reason="no usable update", verdicts=report, times=times)
        draft = self._outbox.draft(order, difference(strategy.state.weights, order.weights), order.briefing.from_edges)
        self._outbox.sent(order, draft)
        return Reply(order.turn, "update", memoryview(draft.encoded), progress.examples, verdicts=report, times=times)

    def _strategy(self, order: Order) -> EdgeStrategy:
        briefing = order.briefing
        if self._current is None or self._current[0] is not briefing:
            children = self._children = OurChildren(order.run, briefing, edges=False)
            strategy = EdgeStrategy(
                self.name, briefing.settings, briefing.model, briefing.shared, briefing.held, children
            )
            strategy.restore(self._store)
            self._current = briefing, strategy
        return self._current[1]
