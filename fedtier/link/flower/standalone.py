"""What a strategy needs when it runs alone, in an ordinary Flower app."""

import copy
from collections.abc import Mapping
from typing import Any

from torch import nn
from torch.utils.data import Dataset

from fedtier.common.config.loading import resolve
from fedtier.common.config.settings import Settings, dotted
from fedtier.common.errors import InputError
from fedtier.common.model.model import Model
from fedtier.common.task.datasets import examples_of, spec_of
from fedtier.common.task.examples import Examples


def standalone(
    module: nn.Module, public: Dataset[Any], given: Mapping[str, object] | None
) -> tuple[Settings, Model, Examples]:
    settings = resolve({"settings": dotted(dict(given or {}))})
    rows = examples_of(public, "public")
    if rows is None or len(rows) < 4:
        raise InputError("public: fewer than 4 rows. The strategy needs public rows to score and to fine-tune on.")
    spec = spec_of(module, {"public": rows})
    return settings, Model(copy.deepcopy(module), spec, settings.client.train, settings.seed), rows
