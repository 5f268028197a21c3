"""One of Flower's own strategies in place of our mean."""

import inspect
from collections.abc import Iterable

import numpy as np
import safetensors.numpy
import torch
from flwr.app import Array, ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.serverapp import strategy as flower

from fedtier.common.compression.update import Update, Weights, applied, mean
from fedtier.common.config.settings import Aggregation
from fedtier.common.errors import InputError
from fedtier.common.model.layout import Layout, join, split
from fedtier.common.protocol.messages import RoundId
from fedtier.common.storage.store import Store
from fedtier.link.flower.messages import ThinGrid, instruction

# Who is asked, and how many are enough, stays our decision.
_OURS = ("fraction_", "min_", "weighted_by", "arrayrecord", "configrecord", "train_metrics", "evaluate_", "selection")
_MEMORY = ("momentum_vector", "m_t", "v_t")  # where those with momentum keep it


def stock_strategy(tier: str, settings: Aggregation) -> flower.FedAvg:
    kind: type[flower.FedAvg] = getattr(flower, str(settings.strategy))
    known = [name for name in inspect.signature(kind).parameters if not name.startswith(_OURS)]
    if unknown := [name for name in settings.options if name not in known]:
        choice = f"Choose from {', '.join(known)}." if known else "It has none: remove it."
        raise InputError(*(f"{tier}.options: {settings.strategy} has no option {name}. {choice}" for name in unknown))
    try:
        strategy = kind(**settings.options)  # type: ignore[arg-type]
    except ValueError as error:
        raise InputError(f"{tier}.options: {error}") from None
    strategy.fraction_train = 0.0  # so that it does not sample, which it would do with the global `random`
    return strategy


class _Nobody(ThinGrid):
    def get_node_ids(self) -> list[int]:
        return []

    def send_and_receive(self, messages: Iterable[Message], *, timeout: float | None = None) -> list[Message]:
        return []


class Stock:
    """Gives the strategy dense parameters in name order. Buffers never reach it: they get a plain mean."""

    def __init__(self, strategy: flower.FedAvg, layout: Layout, edge_rounds: int) -> None:
        self._strategy, self._layout, self._edge_rounds = strategy, layout, edge_rounds

    def __call__(self, base: Weights, updates: list[Update], examples: list[int], round_id: RoundId) -> Update | None:
        # Counted from 1 across edge rounds: FedAdam corrects its bias by it.
        number = (round_id[0] - 1) * self._edge_rounds + round_id[1] if round_id[1] else round_id[0]
        if isinstance(self._strategy, flower.FedAvgM):
            self._strategy.current_arrays = None  # else it would step from its own last result
        self._strategy.configure_train(number, self._arrays(base), ConfigRecord(), _Nobody())
        replies = [self._reply(i, applied(base, u), n) for i, (u, n) in enumerate(zip(updates, examples, strict=True))]
        arrays, _ = self._strategy.aggregate_train(number, replies)
        if arrays is None:
            return None
        tensors = {name: torch.from_numpy(array.numpy()) for name, array in arrays.items()}
        values = join(self._layout.parameters, tensors, torch.float32) - base.parameters
        return Update(values, None, mean(base, updates, examples).buffers)

    def _arrays(self, weights: Weights) -> ArrayRecord:
        slots = self._layout.parameters
        return ArrayRecord({s.names[0]: Array(t) for s, t in zip(slots, split(slots, weights.parameters), strict=True)})

    def _reply(self, node: int, weights: Weights, examples: int) -> Message:
        content = RecordDict({"arrays": self._arrays(weights), "metrics": MetricRecord({"num-examples": examples})})
        return Message(content, reply_to=instruction(RecordDict(), node))

    def save(self, store: Store) -> None:
        for name in _MEMORY:
            if memory := getattr(self._strategy, name, None):
                items = memory.items() if isinstance(memory, dict) else enumerate(memory)
                store.put(name, safetensors.numpy.save({str(key): np.asarray(value) for key, value in items}))

    def restore(self, store: Store) -> None:
        for name in _MEMORY:
            if hasattr(self._strategy, name) and (saved := store.get(name)):
                arrays = safetensors.numpy.load(saved)
                listed = name == "momentum_vector"
                setattr(self._strategy, name, [arrays[str(i)] for i in range(len(arrays))] if listed else arrays)
