"""The server's rule as a Flower `Strategy`."""

from collections.abc import Mapping
from typing import Any, Self

from torch import nn
from torch.utils.data import Dataset

from fedtier.common.aggregation import Tier
from fedtier.common.briefing import Briefing, frozen_digest
from fedtier.common.examples import Pools, joined
from fedtier.common.model import Model
from fedtier.common.sampling import split_public
from fedtier.common.settings import Settings
from fedtier.link.aggregator import Aggregator
from fedtier.link.children import Children, OurChildren
from fedtier.link.ordinary import OrdinaryChildren
from fedtier.link.standalone import standalone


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

    @classmethod
    def for_fleet(cls, run: str, settings: Settings, model: Model, pools: Pools) -> Self:
        """For edges, or devices, that run fedtier."""
        briefing = Briefing(settings, model, pools.shared, pools.edge_held, frozen_digest(model))
        return cls(settings, model, pools, OurChildren(run, briefing, edges=bool(settings.topology.edges)))

    @classmethod
    def alone(cls, module: nn.Module, public: Dataset[Any], settings: Mapping[str, object] | None = None) -> Self:
        """For an ordinary Flower app with ordinary clients: a flat topology."""
        checked, model, rows = standalone(module, public, {**(settings or {}), "topology.edges": 0})
        return cls(checked, model, split_public(rows, checked.seed), OrdinaryChildren(model))
