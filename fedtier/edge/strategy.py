"""The edge's rule as a Flower `Strategy`."""

from collections.abc import Mapping
from typing import Any, Self

from torch import nn
from torch.utils.data import Dataset

from fedtier.common.aggregation.steps import Tier
from fedtier.common.config.settings import Settings
from fedtier.common.model.model import Model
from fedtier.common.task.examples import Examples, joined
from fedtier.common.task.sampling import split_public
from fedtier.link.flower.aggregator import Aggregator
from fedtier.link.flower.children import Children
from fedtier.link.flower.ordinary import OrdinaryChildren
from fedtier.link.flower.standalone import standalone


class EdgeStrategy(Aggregator):
    """Screens the devices' updates, averages them, and trains the average further on public data."""

    def __init__(
        self, name: str, settings: Settings, model: Model, shared: Examples, held: Examples, children: Children
    ) -> None:
        tier = Tier(
            name,
            settings,
            model,
            shared,
            held,
            settings.edge.weighting,
            steps=settings.edge.steps,
            screen=settings.edge.screen,
            gain=settings.edge.gain,
        )
        super().__init__(tier, settings.edge, children, settings.topology.fraction)

    @classmethod
    def alone(cls, module: nn.Module, public: Dataset[Any], settings: Mapping[str, object] | None = None) -> Self:
        """For an ordinary Flower app. If it screens, it holds half of `public` back for that."""
        checked, model, rows = standalone(module, public, settings)
        pools = split_public(rows, checked.seed)
        shared, held = (
            (pools.shared, joined([pools.edge_held, pools.server_held])) if checked.edge.screen else (rows, rows.none())
        )
        return cls("edge", checked, model, shared, held, OrdinaryChildren(model))
