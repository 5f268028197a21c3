"""The server's rule as a Flower `Strategy`."""

import functools
from collections.abc import Mapping
from typing import Any, Self

import safetensors.torch
from torch import nn
from torch.utils.data import Dataset

from fedtier.common.aggregation.steps import State, Tier, running_average
from fedtier.common.compression.publishing import published
from fedtier.common.compression.top_k import rate_of
from fedtier.common.compression.update import Weights
from fedtier.common.config.settings import Settings
from fedtier.common.model.model import Model
from fedtier.common.protocol.feed import digest_of_weights
from fedtier.common.protocol.messages import RoundId
from fedtier.common.protocol.run_setup import RunSetup, frozen_digest
from fedtier.common.storage.store import Store
from fedtier.common.task.examples import Pools, joined
from fedtier.common.task.sampling import split_public
from fedtier.link.flower.aggregator import Aggregator, Outcome
from fedtier.link.flower.children import Children, OurChildren
from fedtier.link.flower.ordinary import OrdinaryChildren
from fedtier.link.flower.poll import Exchange
from fedtier.link.flower.standalone import standalone
from fedtier.link.grpc.frames import Final


class ServerStrategy(Aggregator):
    """Scores each candidate on withheld rows, averages the best, and steps with momentum.

    In a flat topology it also does the edge's part: it scores on both held pools, and fine-tunes.
    """

    def __init__(self, settings: Settings, model: Model, pools: Pools, children: Children) -> None:
        own, flat = settings.server, not settings.topology.edges
        held = joined([pools.edge_held, pools.server_held]) if flat else pools.server_held
        steps = settings.edge.steps if flat and not own.strategy else 0
        tier = Tier(
            "server",
            settings,
            model,
            pools.shared,
            held,
            own.weighting,
            own.keep,
            steps,
            own.momentum,
            own.screen,
            settings.edge.gain if flat else 1.0,
        )
        super().__init__(tier, own, children, settings.topology.fraction if flat else 1.0)
        self._average, self._result = model.initial, functools.lru_cache(maxsize=1)(self._result_of)

    def round(self, round_id: RoundId, roster: Mapping[str, int]) -> Exchange[Outcome]:
        outcome = yield from super().round(round_id, roster)
        if self.tier.settings.server.averaging:
            self._average = running_average(self._average, self.state.weights, round_id[0])
        return outcome

    def result(self) -> tuple[Weights, bytes | None]:
        """The run's model and, on a compressed link, the change that takes a child there from the last round's."""
        return self._result(self.state.weights, self._average)

    def _result_of(self, last: Weights, average: Weights) -> tuple[Weights, bytes | None]:
        settings, layout = self.tier.settings.server, self.tier.model.layout
        if not settings.averaging:
            return last, None
        if (rate := rate_of(settings, layout)) is None:
            return average, None
        state, change = published(State(last), State(average), layout, rate)
        return state.weights, change

    def hand_over(self, final: Final) -> Children:
        """The children, ready to be sent the run's model. No round may follow."""
        assert isinstance(self.children, OurChildren), "only a deployed fleet is sent a final model"
        (weights, change), feed = self.result(), self.children.feed
        if change:
            feed.follow(feed.anchor, [change], digest_of_weights(weights), weights)
        self.children.hand_over(final, weights)
        return self.children

    def save(self, store: Store, *, weights: bool = True) -> None:
        super().save(store, weights=weights)
        if self.tier.settings.server.averaging:
            store.put("average", safetensors.torch.save(vars(self._average)))

    def restore(self, store: Store) -> None:
        super().restore(store)
        if saved := store.get("average"):
            self._average = Weights(**safetensors.torch.load(saved))

    @classmethod
    def for_fleet(cls, run: str, settings: Settings, model: Model, pools: Pools) -> Self:
        """For edges, or devices, that run fedtier."""
        setup = RunSetup(settings, model, pools.shared, pools.edge_held, frozen_digest(model))
        return cls(settings, model, pools, OurChildren(run, setup, edges=bool(settings.topology.edges)))

    @classmethod
    def alone(cls, module: nn.Module, public: Dataset[Any], settings: Mapping[str, object] | None = None) -> Self:
        """For an ordinary Flower app with ordinary clients: a flat topology."""
        checked, model, rows = standalone(module, public, {**(settings or {}), "topology.edges": 0})
        return cls(checked, model, split_public(rows, checked.seed), OrdinaryChildren(model))
