"""What a child is told once per run: the settings, the task and its share of the public rows."""

import functools
import importlib
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import msgspec
import numpy as np
import safetensors.numpy
from pydantic import ValidationError

from fedtier.common.compression.serialising import encode_weights
from fedtier.common.compression.top_k import Rate, rate_of
from fedtier.common.compression.update import Weights
from fedtier.common.config.importing import not_here
from fedtier.common.config.settings import FREE_KEYS, SECTIONS, Settings
from fedtier.common.errors import InputError, MalformedError
from fedtier.common.install import need_full_install
from fedtier.common.model.abstract import AbstractModel
from fedtier.common.model.layout import Layout
from fedtier.common.model.numpy_model import NumPyModel
from fedtier.common.model.tensor_file import tensor_file
from fedtier.common.model.traits import Traits
from fedtier.common.protocol.feed import digest_of_weights
from fedtier.common.protocol.messages import MAX_UNPACKED, Wire, pack, squeeze, unpack, unsqueeze
from fedtier.common.protocol.own_code import OwnCode
from fedtier.common.runtime.arrays import Array, is_numpy, to_numpy, type_name
from fedtier.common.runtime.hardware import may_have_gpu
from fedtier.common.storage.content import Pieces
from fedtier.common.task.examples import EncodedRows, Examples, LazyRows, RowsOf
from fedtier.common.task.fingerprints import digest_of
from fedtier.common.task.parts import encoded_rows
from fedtier.common.task.spec import TaskSpec

# What may change while the run goes on cannot be in what travels once.
_LEFT_OUT: dict[str, Any] = {
    section: {key.partition(".")[2] for key in FREE_KEYS if key.startswith(section)} for section in SECTIONS
}
KNOWN_MODELS = 16
KNOWN_VALUES = 1 << 21


class SetupMessage(Wire, frozen=True):
    settings: str  # JSON
    spec: TaskSpec
    signature: int  # of the model's layout
    frozen: bytes  # SHA-256 of the frozen weights
    rows: bytes  # safetensors: `x` and `y` of each pool
    traits: Traits = Traits()
    trees: dict[str, list[bytes]] = msgspec.field(default_factory=dict)  # a user's rows by pool, in place of `x`
    scores_each_round: bool = False
    partial: bool = False


@dataclass(frozen=True, eq=False)
class Known:
    """Weights whose digest has been checked."""

    digest: bytes
    weights: Weights
    layout: Layout

    @functools.cached_property
    def encoded(self) -> bytes:
        return encode_weights(self.weights, self.layout)


@dataclass(frozen=True, eq=False)
class RunSetup:
    settings: Settings
    model: AbstractModel
    shared: RowsOf[Array]
    held: RowsOf[Array]  # an edge's; never a device's
    frozen_digest: bytes
    scores_each_round: bool = False  # the server has no test rows, so devices send scores with their updates
    partial: bool = False  # the shared model lacks local statistics, as the server has no rows to estimate them on
    _known: dict[bytes, Known] = field(default_factory=dict)
    _lock: threading.RLock = field(default_factory=threading.RLock)

    def known(self, digest: bytes, make: Callable[[], Weights]) -> Known:
        """The last few models are kept, so that the nodes of one process work each out once."""
        several = self.way_down or self.settings.topology.edges  # otherwise all nodes have the same model
        fit = min(KNOWN_MODELS, KNOWN_VALUES // self.model.layout.size) if several else 0
        most = max(1, fit) if self.way_down else fit  # a model that travels whole needs no earlier one
        with self._lock:
            found = self._known.pop(digest, None)
            while len(self._known) > most:
                del self._known[next(iter(self._known))]
            self._known[digest] = found or Known(digest, make(), self.model.layout)
            return self._known[digest]

    @functools.cached_property
    def initial_digest(self) -> bytes:
        """The digest of the model as this node builds it. If the parent's model is the same, it need not travel."""
        return digest_of_weights(self.model.initial)

    @functools.cached_property
    def frozen_size(self) -> int:
        """In bytes, as they would travel."""
        return len(frozen_bytes(self.model))

    @functools.cached_property
    def way_down(self) -> Rate | None:
        return rate_of(self.settings.server, self.model.layout)

    @functools.cached_property
    def from_devices(self) -> Rate | None:
        return rate_of(self.settings.client, self.model.layout, self.settings.client.budget)

    @functools.cached_property
    def from_edges(self) -> Rate | None:
        return rate_of(self.settings.edge, self.model.layout)

    @functools.cached_property
    def for_devices(self) -> bytes:
        needed = self.settings.devices_get_public_rows
        return self._message(self.shared if needed else self.shared.none(), self.held.none())

    @functools.cached_property
    def for_edges(self) -> bytes:
        needed = self.settings.devices_get_public_rows or self.settings.edge.steps
        return self._message(
            self.shared if needed else self.shared.none(), self.held if self.settings.edge.screen else self.held.none()
        )

    def _message(self, shared: RowsOf[Array], held: RowsOf[Array]) -> bytes:
        pools = {"shared": shared, "held": held}
        tensors = {f"{pool}.y": rows.y for pool, rows in pools.items()}
        tensors |= {f"{pool}.x": rows.x for pool, rows in pools.items() if isinstance(rows, Examples)}
        trees = {pool: encoded_rows(rows) for pool, rows in pools.items() if isinstance(rows, LazyRows)}
        settings = settings_for_children(self.settings)
        model = self.model
        rows = safetensors.numpy.save({name: np.ascontiguousarray(to_numpy(x)) for name, x in tensors.items()})
        message = SetupMessage(
            settings,
            model.spec,
            model.layout.signature,
            self.frozen_digest,
            rows,
            model.traits,
            trees,
            self.scores_each_round,
            self.partial,
        )
        if len(packed := pack(message)) > MAX_UNPACKED:
            raise InputError(
                f"the public rows that a node needs take {len(packed) / 2**30:.2f} GiB, and only "
                f"{MAX_UNPACKED / 2**30:.0f} GiB can be sent to it. Give fewer or smaller public rows."
            )
        return squeeze(packed)


def settings_for_children(settings: Settings) -> str:
    return settings.without_paths().model_dump_json(exclude=_LEFT_OUT, exclude_defaults=True)


def settings_from_parent(told: str) -> Settings:
    try:
        return Settings.model_validate_json(told)
    except ValidationError as error:
        raise MalformedError(f"the run's settings are not valid: {error.errors()[0]['loc']}") from None


def _safetensors(model: AbstractModel) -> Any:
    """The part of that library for the model's arrays. Frozen tensors may have types that NumPy lacks."""
    return importlib.import_module("safetensors.numpy" if is_numpy(model.layout.blank) else "safetensors.torch")


def frozen_bytes(model: AbstractModel) -> bytes | Pieces:
    return tensor_file(model.frozen())


def frozen_digest(model: AbstractModel) -> bytes:
    return digest_of(model.frozen())


def load_tensors(data: bytes, model: AbstractModel) -> dict[str, Array]:
    try:
        return dict(_safetensors(model).load(data))
    except (safetensors.SafetensorError, KeyError, TypeError, ValueError, RuntimeError) as error:
        raise MalformedError(f"tensors are damaged: {error!s:.200}") from None


class RunSetups:
    """Opens set-up messages. The nodes of one process share one, and so share the model and the rows."""

    def __init__(self, own: OwnCode | None = None, model: AbstractModel | None = None, *, small: bool = False) -> None:
        """`model` is the server's, where that runs in this process, so that its frozen weights are held only once.

        A `small` node computes a built-in model with NumPy, unless it has code of the user's or a GPU.
        """
        self.own, self._model = own or OwnCode(), model
        self._with_numpy = small and not self.own.takes_part_in_training and not may_have_gpu()
        self._lock = threading.Lock()
        self._open = functools.lru_cache(maxsize=2)(self._read)  # an edge's message and a device's
        self._complete: RunSetup | None = None

    def open(self, data: bytes, frozen: bytes | None) -> RunSetup | None:
        """None while this node's own frozen weights differ from the run's and `frozen` does not supply them."""
        with self._lock:
            setup = self._open(data)
            if setup is not self._complete and frozen_digest(setup.model) != setup.frozen_digest:
                tensors = load_tensors(frozen, setup.model) if frozen else {}
                if digest_of(tensors) != setup.frozen_digest:
                    return None
                setup.model.load_frozen(tensors)
            self._complete = setup
            return setup

    def _read(self, data: bytes) -> RunSetup:
        setup_message = unpack(unsqueeze(data), SetupMessage)
        settings = settings_from_parent(setup_message.settings)
        model = self._model or self._built(settings, setup_message)
        if model.layout.signature != setup_message.signature:
            raise InputError(
                f"this node's model has other names, shapes or types than the run's ({settings.model.source}). "
                "Give it the same model.source, and the same code, as the server."
            )
        tensors = load_tensors(setup_message.rows, model)
        shared, held = (_pool(setup_message, tensors, pool) for pool in ("shared", "held"))
        return RunSetup(
            settings, model, shared, held, setup_message.frozen, setup_message.scores_each_round, setup_message.partial
        )

    def _built(self, settings: Settings, message: SetupMessage) -> AbstractModel:
        spec = message.spec
        if spec.own_task and not self.own.task:
            raise not_here("data.task", settings.data.task)
        if self._with_numpy:
            return NumPyModel.built(settings.model, spec, settings.seed, settings.client.train)
        need_full_install("code of your own in a CONFIG")
        from fedtier.common.model.architectures import build
        from fedtier.common.model.model import Model

        module = build(settings.model, spec, settings.seed, self.own.model)
        task = self.own.task if spec.own_task else None
        return Model(module, spec, settings.client.train, settings.seed, task=task, traits=message.traits)


def _pool(message: SetupMessage, tensors: Mapping[str, Array], pool: str) -> RowsOf[Array]:
    spec, trees, x, y = message.spec, message.trees.get(pool), tensors.get(f"{pool}.x"), tensors.get(f"{pool}.y")
    if y is not None and y.ndim == 1:
        if trees is not None and len(trees) == len(y) and spec.own_task:
            return LazyRows.of(EncodedRows(trees), y)
        if (
            x is not None
            and type_name(x) == spec.array_dtype.name
            and (x := spec.stored(x)).shape == (len(y), *spec.stored_shape)
        ):
            return Examples(x, y)
    raise MalformedError(f"the run's {pool} rows do not fit its task")
