"""An edge as its server sees it: one request in, one update out, and edge rounds in between."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import cast

import msgspec

from fedtier.common.aggregation.steps import State
from fedtier.common.aggregation.verdicts import Verdict
from fedtier.common.compression.outbox import Outbox
from fedtier.common.compression.update import difference
from fedtier.common.config.settings import Settings
from fedtier.common.model.model import Model
from fedtier.common.protocol.descriptions import read_description
from fedtier.common.protocol.inbox import Inbox, TrainInstruction
from fedtier.common.protocol.messages import (
    Query,
    Reply,
    Request,
    RoundId,
    as_field,
    mean_metrics,
    pack,
    pack_times,
    pack_verdicts,
    packed_content,
    unpack,
)
from fedtier.common.protocol.run_setup import RunSetup, RunSetups
from fedtier.common.protocol.scores import quality, read_scores
from fedtier.common.storage.content import assembled
from fedtier.common.storage.names import NodeKey
from fedtier.common.storage.store import Store
from fedtier.common.task.description import added
from fedtier.edge.strategy import EdgeStrategy
from fedtier.link.flower.children import Children, OurChildren
from fedtier.link.flower.poll import Exchange
from fedtier.link.flower.queries import AskedAlike, gather
from fedtier.link.grpc.frames import Final


class Progress(msgspec.Struct):
    """How far an edge has come with one request."""

    server_round: int
    model: bytes  # digest of the one received
    edge_rounds: int = 0
    examples: int = 0
    verdicts: list[Verdict] = []
    metrics: list[dict[str, float]] = []  # of each edge round
    scores: bytes | None = None  # the devices', of the model received


class Edge:
    def __init__(
        self,
        name: str,
        roster: Mapping[str, int],
        store: Store,
        setups: RunSetups,
        check: Callable[[Settings], None] = lambda settings: None,
    ) -> None:
        """`check` raises if this edge must not work under a run's settings."""
        self._check = check
        self.name, self._roster, self._store, self._own = name, roster, store, setups.own
        self._inbox = Inbox(store, setups)
        self._outbox = Outbox(store)
        self._current: tuple[RunSetup, EdgeStrategy] | None = None
        self.quality: dict[str, dict[str, float]] = {}  # of the final model at this site

    def reply(self, request: Request) -> Exchange[Reply]:
        if request.query == Query.DESCRIBE:
            found = yield from gather(AskedAlike(request, edges=False), self._roster, lambda d, _: read_description(d))
            return found.reply(request.round_id, added(found.values.values()) if found.values else None)
        instruction = self._inbox.open(request)
        if isinstance(instruction, Reply):
            return instruction
        self._check(instruction.setup.settings)
        if instruction.final:
            model = as_field(assembled([request.model]))
            kept = msgspec.structs.replace(request, model=model, setup_message=None, frozen=None)
            self._store.put(NodeKey.FINAL, packed_content(kept))
            return Reply(instruction.round_id, "stored")
        if instruction.query:
            return (yield from self._scores(instruction, instruction.query))
        return (yield from self._rounds(instruction))

    def _scores(self, instruction: TrainInstruction, query: Query) -> Exchange[Reply]:
        self._strategy(instruction)
        route, round_id, spec = instruction.route, instruction.round_id, instruction.setup.model.spec
        devices = self._children.for_query(query, round_id, instruction.weights, route.base or b"", route.changes)
        slow = query == Query.SCORE and instruction.setup.settings.client.personalise
        found = yield from gather(
            devices, self._roster, functools.partial(read_scores, spec=spec, edge=False), slow=slow
        )
        scores = {name: each[name] for name, each in found.values.items()}
        if query == Query.SCORE:
            self.quality = quality(scores, spec)
        return found.reply(round_id, scores or None)

    def prepare_delivery(self, final: Final) -> Children:
        """Make the edge's devices ready to be sent the final model that it has stored."""
        instruction = self._inbox.open(unpack(self._store.get(NodeKey.FINAL) or b"", Request))
        assert isinstance(instruction, TrainInstruction), "it was understood when it was stored"
        self._strategy(instruction)
        self._follow(instruction)
        self._children.prepare_delivery(final, instruction.weights, instruction.threshold)
        return self._children

    def _follow(self, instruction: TrainInstruction) -> None:
        route = instruction.route
        self._children.feed.follow(route.base or route.digest, route.changes, route.digest, instruction.weights)

    def _rounds(self, instruction: TrainInstruction) -> Exchange[Reply]:
        strategy, settings, store = self._strategy(instruction), instruction.setup.settings, self._store
        saved, model = store.get(NodeKey.PROGRESS), instruction.route.digest
        progress = unpack(saved, Progress) if saved else None
        if progress is None or (progress.server_round, progress.model) != (instruction.round_id.server, model):
            progress = Progress(instruction.round_id.server, model)
            strategy.state = State(instruction.weights, reputations=strategy.state.reputations)
            self._follow(instruction)
        else:
            strategy.restore(store)
            self._children.feed.resume(instruction.weights)
        for edge_round in range(progress.edge_rounds + 1, settings.edge.rounds + 1):
            outcome = yield from strategy.round(
                RoundId(progress.server_round, edge_round), self._roster, instruction.lr_factor
            )
            progress.metrics.append(dict(outcome.metrics))
            progress.scores = pack(outcome.scores) if outcome.scores else progress.scores
            progress.edge_rounds, progress.examples = edge_round, min(progress.examples + outcome.examples, 2**53)
            progress.verdicts += [msgspec.structs.replace(v, edge_round=edge_round) for v in outcome.verdicts]
            # A device remembers only its last reply, so each edge round is committed before the next begins.
            # The last edge round is committed together with the reply to the server.
            last = edge_round == settings.edge.rounds
            strategy.save(store, weights=not last)
            store.put(NodeKey.PROGRESS, None if last else pack(progress))
            if not last:
                store.commit()

        verdicts = progress.verdicts
        self._outbox.settle(instruction)
        report, times = pack_verdicts(verdicts), pack_times(verdicts)
        reply = Reply(instruction.round_id, "abstained", verdicts=report, times=times, sums=progress.scores)
        if not settings.edge.steps and all(verdict.verdict != "kept" for verdict in verdicts):
            return msgspec.structs.replace(reply, reason="no usable update")
        change = difference(strategy.state.weights, instruction.weights)
        strategy.state = replace(strategy.state, weights=instruction.weights)  # the next request brings its own
        draft = self._outbox.draft(instruction, change, instruction.setup.from_edges)
        self._outbox.sent(instruction, draft)
        reply = msgspec.structs.replace(reply, kind="update", update=draft.in_reply(), examples=progress.examples)
        return reply.with_metrics(mean_metrics((1, metrics) for metrics in progress.metrics))

    def _strategy(self, instruction: TrainInstruction) -> EdgeStrategy:
        setup = instruction.setup
        if self._current is None or self._current[0] is not setup:
            children = self._children = OurChildren(instruction.run, setup, edges=False)
            strategy = EdgeStrategy(
                self.name, setup.settings, cast(Model, setup.model), setup.shared, setup.held, children, self._own
            )
            strategy.restore(self._store)
            self._current = setup, strategy
        return self._current[1]
