"""What the server's and the edge's strategies have in common: ask children, and make one model of their answers."""

import dataclasses
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from logging import INFO
from typing import Any, Self

import msgspec
import safetensors.torch
from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord
from flwr.common import log
from flwr.serverapp import Grid
from flwr.serverapp.strategy import FedAvg, Strategy

from fedtier.common.aggregation.screening import Reputations
from fedtier.common.aggregation.steps import State, Tier, aggregate
from fedtier.common.aggregation.verdicts import Verdict
from fedtier.common.compression.update import Weights
from fedtier.common.config.settings import Aggregation
from fedtier.common.protocol.messages import RoundId, pack, unpack
from fedtier.common.runtime.seeds import generator
from fedtier.common.storage.store import Store
from fedtier.common.task.sampling import asked
from fedtier.link.flower.children import Children
from fedtier.link.flower.messages import wait_for_nodes
from fedtier.link.flower.ordinary import OrdinaryChildren, arrays_of, tensors_of
from fedtier.link.flower.poll import Exchange, Poll
from fedtier.link.flower.stock import Stock, stock_strategy


@dataclass(frozen=True)
class Outcome:
    verdicts: list[Verdict]  # on this aggregator's children
    below: list[Verdict]  # its edges' verdicts on their devices
    examples: int  # claimed by the updates that were kept


class Aggregator(Strategy):
    """`round` is how fedtier's carriers run it; Flower's `start` runs the same two halves on ordinary clients."""

    def __init__(self, tier: Tier, own: Aggregation, children: Children, fraction: float) -> None:
        self._stock = (
            Stock(stock_strategy(tier.name, own), tier.model.layout, tier.settings.edge.rounds)
            if own.strategy
            else None
        )
        self.tier = dataclasses.replace(tier, combine=self._stock)
        self.state = State(tier.model.initial)
        self.outcome = Outcome([], [], 0)  # of the last round
        self.children, self._fraction = children, fraction
        self._record = Reputations()
        self._evaluation: Strategy | None = None

    def round(self, round_id: RoundId, roster: Mapping[str, int]) -> Exchange[Outcome]:
        """`roster` gives each child's node id by its name."""
        self._open(round_id, roster)
        yield self._poll
        return self._close()

    def _open(self, round_id: RoundId, roster: Mapping[str, int]) -> None:
        names = asked(roster, self._fraction, generator(self.tier.settings.seed, "asked", *round_id, self.tier.name))
        self.children.begin(round_id, self.state.weights)
        self._round_id, self._poll = round_id, Poll(self.children, {name: roster[name] for name in names})

    def _close(self) -> Outcome:
        answers = dict(sorted(self._poll.answers.items()))
        updates = {name: answer.update for name, answer in answers.items() if answer.update}
        examples = {name: answers[name].examples for name in updates}
        after, judged = aggregate(self.tier, self.state, updates, examples, self._round_id, self._record)
        below = [msgspec.structs.replace(v, edge=name) for name, answer in answers.items() for v in answer.below]
        kept = sum(examples[verdict.node] for verdict in judged if verdict.verdict == "kept")
        self.outcome = Outcome(self._poll.verdicts(judged), below, kept)
        self.state = self.children.conclude(self.outcome.verdicts, self.state, after)
        del self._poll  # and with it the round's updates
        return self.outcome

    def save(self, store: Store, *, weights: bool = True) -> None:
        """Put into `store` all that the next round depends on."""
        tensors = {"parameters": self.state.weights.parameters, "buffers": self.state.weights.buffers}
        tensors |= {name: t for name in ("velocity", "residual") if (t := getattr(self.state, name)) is not None}
        store.put("state", safetensors.torch.save(tensors) if weights else None)
        store.put("record", pack(self._record))
        self.children.save(store)
        if self._stock:
            self._stock.save(store)

    def restore(self, store: Store) -> None:
        if saved := store.get("state"):
            tensors = safetensors.torch.load(saved)
            self.state = State(
                Weights(tensors["parameters"], tensors["buffers"]), tensors.get("velocity"), tensors.get("residual")
            )
        self._record = unpack(store.get("record") or pack(Reputations()), Reputations)
        self.children.restore(store)
        if self._stock:
            self._stock.restore(store)

    def with_evaluation(self, **arguments: Any) -> Self:
        """Also have ordinary clients evaluate each round's model, as Flower's FedAvg does given `arguments`."""
        self._evaluation = FedAvg(**{"min_evaluate_nodes": 1, "min_available_nodes": 1, **arguments})
        return self

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> list[Message]:
        model = self.tier.model
        tensors = tensors_of(arrays, model)
        model.load_frozen({name: tensors[name] for name in model.frozen()})
        self.state = State(model.layout.weights(tensors), self.state.velocity if server_round > 1 else None)
        if isinstance(self.children, OrdinaryChildren):
            self.children.config = config
        self._open(
            (server_round, 0),
            {str(node): node for node in wait_for_nodes(grid, self.tier.settings.topology.devices or 1)},
        )
        return self._poll.requests()

    def aggregate_train(self, server_round: int, replies: Iterable[Message]) -> tuple[ArrayRecord, MetricRecord]:
        """The next model, and how many replies got each verdict."""
        self._poll.receive(replies)
        counts = Counter(verdict.verdict for verdict in self._close().verdicts)
        return arrays_of(self.state.weights, self.tier.model), MetricRecord({str(k): n for k, n in counts.items()})

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        return self._evaluation.configure_evaluate(server_round, arrays, config, grid) if self._evaluation else []

    def aggregate_evaluate(self, server_round: int, replies: Iterable[Message]) -> MetricRecord | None:
        return self._evaluation.aggregate_evaluate(server_round, replies) if self._evaluation else None

    def summary(self) -> None:
        tier = self.tier
        log(INFO, "\t└──> keep %s, %d fine-tuning steps, momentum %s", tier.keep, tier.steps, tier.momentum)
