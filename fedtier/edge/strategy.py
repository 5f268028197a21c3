"""The edge's rule as a Flower `Strategy`."""

from collections.abc import Mapping
from typing import Any, Self

from torch import nn
from torch.utils.data import Dataset

from fedtier.common.aggregation import Tier
from fedtier.common.examples import Examples
from fedtier.common.model import Model
from fedtier.common.settings import Settings
from fedtier.link.aggregator import Aggregator
from fedtier.link.children import Children
from fedtier.link.ordinary import OrdinaryChildren
from fedtier.link.standalone import standalone


class EdgeStrategy(Aggregator):
    """Averages the devices' updates, and trains the average further on public data."""

    def __init__(
        self, name: str, settings: Settings, model: Model, shared: Examples, held: Examples, children: Children
    ) -> None:
        tier = Tier(name, settings, model, shared, held, settings.edge.weighting, steps=settings.edge.steps)
        super().__init__(tier, settings.edge, children, settings.topology.fraction)

    @classmethod
    def alone(cls, module: nn.Module, public: Dataset[Any], settings: Mapping[str, object] | None = None) -> Self:
        """For an ordinary Flower app. It scores nothing, so it fine-tunes on all of `public`."""
        checked, model, rows = standalone(module, public, settings)
        return cls("edge", checked, model, rows, rows.none(), OrdinaryChildren(model))
