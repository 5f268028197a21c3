"""A Flower strategy in place of our mean: one of Flower's own by name, or the user's."""

import inspect
from collections.abc import Callable
from contextlib import suppress
from types import SimpleNamespace
from typing import Any

import safetensors.numpy
import torch
from flwr.app import Array, ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.common import Code, FitRes, Parameters, Status, ndarrays_to_parameters, parameters_to_ndarrays
from flwr.serverapp import strategy as flower

from fedtier.common.aggregation.averaging import moved_by
from fedtier.common.aggregation.steps import Measurements, Round, State, Step, StepResult, Updates, without
from fedtier.common.compression.update import Update, Weights, applied, mean
from fedtier.common.config.importing import names_code, not_here
from fedtier.common.config.settings import Aggregation
from fedtier.common.errors import InputError
from fedtier.common.model.layout import Layout, join, split
from fedtier.common.runtime.seeds import Stream, derive
from fedtier.common.storage.store import ParentKey, Store
from fedtier.common.task.trees import decode_tree, encode_tree
from fedtier.link.flower.messages import NamedNodes, instruction

# Prefixes of the options that fedtier sets itself, such as who is asked and how many are enough.
_OURS = ("fraction_", "min_", "weighted_by", "arrayrecord", "configrecord", "train_metrics", "evaluate_", "selection")
_FIRST_RELEASE = ("momentum_vector", "m_t", "v_t")  # the attributes that it stored, each under its own key


def stock_step(tier: str, settings: Aggregation, own: Callable[..., Any] | None) -> "Stock | None":
    """`own` makes the user's strategy from its options."""
    if not settings.strategy:
        return None
    if names_code(settings.strategy) and not own:
        raise not_here(f"{tier}.strategy", settings.strategy)
    kind = own if own and names_code(settings.strategy) else getattr(flower, settings.strategy)
    known = [name for name in inspect.signature(kind).parameters if not name.startswith(_OURS)]
    if not names_code(settings.strategy) and (unknown := [name for name in settings.options if name not in known]):
        choice = f"Choose from {', '.join(known)}." if known else "It has none: remove it."
        raise InputError(*(f"{tier}.options: {settings.strategy} has no option {name}. {choice}" for name in unknown))
    try:
        strategy = kind(**settings.options)
    except (TypeError, ValueError) as error:
        raise InputError(f"{tier}.options: {error}") from None
    if not (isinstance(strategy, flower.Strategy) or hasattr(strategy, "aggregate_fit")):
        raise InputError(f"{tier}.strategy is a {type(strategy).__name__}. Give a Flower Strategy.")
    if getattr(strategy, "proximal_mu", 0):
        raise InputError(f"{tier}.strategy: FedProx works on the devices, not here. Set client.proximal in its place.")
    return Stock(strategy)


class Stock(Step):
    """Gives the strategy the trained parameters, dense and in name order. Buffers get a weighted mean."""

    needs_single_updates = True

    def __init__(self, strategy: Any) -> None:
        self._strategy = strategy

    def __call__(self, round: Round, state: State, updates: Updates) -> StepResult:
        _, updates, found = without(state, updates, {n: "no examples" for n, u in updates.items() if not u.examples})
        if not updates:
            return StepResult(state, updates, found)
        # Counted from 1 across edge rounds: FedAdam corrects its bias by it.
        server, edge = round.id
        number, layout = (server - 1) * round.settings.edge.rounds + edge if edge else server, round.model.layout
        with Stream(derive(round.settings.seed, "strategy", *round.id, round.aggregator)):
            modern = isinstance(self._strategy, flower.Strategy)
            arrays = (self._by_messages if modern else self._by_results)(number, state.weights, updates, layout)
        if arrays is None:
            reasons = dict.fromkeys(updates, "too few updates for the strategy")
            return StepResult(state, {}, Measurements({**found.rejected, **reasons}))
        tensors = {name: torch.from_numpy(array.numpy()) for name, array in arrays.items()}
        values = join(layout.parameters, tensors, torch.float32, layout.device) - state.weights.parameters
        each = list(updates.values())
        buffers = mean(state.weights, [one.update for one in each], [one.examples for one in each]).buffers
        return StepResult(moved_by(round, state, Update(values, None, buffers)), updates, found)

    def _by_messages(self, number: int, base: Weights, updates: Updates, layout: Layout) -> ArrayRecord | None:
        strategy, replies = self._strategy, []
        if isinstance(strategy, flower.FedAvgM):
            strategy.current_arrays = None  # else it would step from its own last result
        waited_for = (getattr(strategy, f"min_{what}_nodes", 0) for what in ("train", "available"))
        present = NamedNodes({str(node): node for node in range(max(len(updates), *waited_for))})
        strategy.configure_train(number, _array_record(base, layout), ConfigRecord(), present)
        shared = set.intersection(*(set(one.metrics) for one in updates.values()))  # Flower wants the same from all
        for node, one in enumerate(updates.values()):
            metrics = MetricRecord({**{key: one.metrics[key] for key in sorted(shared)}, "num-examples": one.examples})
            content = RecordDict({"arrays": _array_record(applied(base, one.update), layout), "metrics": metrics})
            replies.append(Message(content, reply_to=instruction(RecordDict(), node)))
        arrays: ArrayRecord | None = strategy.aggregate_train(number, replies)[0]
        return arrays

    def _by_results(self, number: int, base: Weights, updates: Updates, layout: Layout) -> ArrayRecord | None:
        """For a strategy of `flwr.server.strategy`, the API that goes with NumPyClients."""
        strategy, start = self._strategy, _array_record(base, layout)
        if hasattr(strategy, "current_weights"):  # else these would step from their own last result
            strategy.current_weights = start.to_numpy_ndarrays()
        strategy.initial_parameters = ndarrays_to_parameters(start.to_numpy_ndarrays())
        results = []
        for name, one in updates.items():
            sent = ndarrays_to_parameters(_array_record(applied(base, one.update), layout).to_numpy_ndarrays())
            results.append(
                (SimpleNamespace(cid=name), FitRes(Status(Code.OK, ""), sent, one.examples, {**one.metrics}))
            )
        parameters: Parameters | None = strategy.aggregate_fit(number, results, [])[0]
        if parameters is None:
            return None
        return ArrayRecord(dict(zip(start, map(Array, parameters_to_ndarrays(parameters)), strict=True)))

    def save(self, store: Store) -> None:
        """Every attribute that is made of arrays, numbers and text, such as momentum."""
        memory = {}
        for name, value in vars(self._strategy).items():
            record = isinstance(value, ArrayRecord)
            with suppress(TypeError, OverflowError):
                memory[name] = (record, encode_tree({k: a.numpy() for k, a in value.items()} if record else value))
        store.put(ParentKey.STRATEGY, encode_tree(memory))

    def restore(self, store: Store) -> None:
        if saved := store.get(ParentKey.STRATEGY):
            for name, (record, encoded) in decode_tree(saved).items():
                value = decode_tree(encoded)
                setattr(self._strategy, name, ArrayRecord({k: Array(a) for k, a in value.items()}) if record else value)
            return
        for name in _FIRST_RELEASE:
            if hasattr(self._strategy, name) and (saved := store.get(name)):
                arrays = safetensors.numpy.load(saved)
                listed = name == "momentum_vector"
                setattr(self._strategy, name, [arrays[str(i)] for i in range(len(arrays))] if listed else arrays)


def _array_record(weights: Weights, layout: Layout) -> ArrayRecord:
    tensors = split(layout.parameters, weights.parameters.cpu())
    return ArrayRecord({slot.names[0]: Array(tensor) for slot, tensor in zip(layout.parameters, tensors, strict=True)})
