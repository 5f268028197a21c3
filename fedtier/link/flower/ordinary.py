"""Ordinary Flower clients as children: dense weights by name, both ways."""

import math
import sys
from collections.abc import Iterable

import torch
from flwr.app import ArrayRecord, ConfigRecord, Message, RecordDict
from torch import Tensor

from fedtier.common.aggregation.verdicts import Verdict
from fedtier.common.compression.serialising import well_formed
from fedtier.common.compression.top_k import Rate
from fedtier.common.compression.update import Weights, difference
from fedtier.common.errors import MalformedError
from fedtier.common.model.layout import check_fit
from fedtier.common.model.model import Model
from fedtier.common.protocol.messages import RoundId
from fedtier.common.storage.store import Store
from fedtier.link.flower.children import Answer


def tensors_of(arrays: ArrayRecord, model: Model) -> dict[str, Tensor]:
    """The arrays as tensors that fit the model."""
    try:
        tensors = {name: torch.from_numpy(array.numpy()) for name, array in arrays.items()}
    except (TypeError, ValueError, EOFError, MemoryError) as error:
        raise MalformedError(f"an array cannot be read: {error!s:.200}") from None
    check_fit(model.layout.parameters + model.layout.buffers + model.layout.frozen, tensors)
    return tensors


def arrays_of(weights: Weights, model: Model) -> ArrayRecord:
    return ArrayRecord.from_torch_state_dict(model.state_dict(weights))


class OrdinaryChildren:
    """They are sent `arrays` and `config`, and reply with one ArrayRecord and the metric `num-examples`."""

    reply_limit = sys.maxsize  # Flower's transport has its own
    way_down: Rate | None = None

    def __init__(self, model: Model) -> None:
        self._model = model
        self.config = ConfigRecord()

    def begin(self, round_id: RoundId, weights: Weights, lr_factor: float) -> None:
        self._weights = weights
        config = ConfigRecord({**self.config, "server-round": round_id.server})
        self._request = RecordDict({"arrays": arrays_of(weights, self._model), "config": config})

    def request(self, name: str) -> RecordDict:
        return self._request

    def read(self, name: str, reply: Message) -> Answer:
        records, layout = list(reply.content.array_records.values()), self._model.layout
        if len(records) != 1:
            raise MalformedError(f"{len(records)} ArrayRecords in place of one")
        metrics = {key: value for record in reply.content.metric_records.values() for key, value in record.items()}
        examples = metrics.pop("num-examples", None)
        if not isinstance(examples, int | float) or not 0 <= examples < math.inf:
            raise MalformedError(f"the metric num-examples is {examples!r:.40}, not a count")
        update = difference(layout.weights(tensors_of(records[0], self._model)), self._weights)
        figures = {key: float(value) for key, value in metrics.items() if not isinstance(value, list)}
        return Answer(well_formed(update, layout), int(examples), metrics=figures)

    def conclude(self, verdicts: Iterable[Verdict], change: bytes | None, weights: Weights) -> None:
        """They keep nothing from round to round."""

    def save(self, store: Store) -> None:
        """They are sent everything every time."""

    def restore(self, store: Store) -> None:
        """They are sent everything every time."""
