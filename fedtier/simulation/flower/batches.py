"""Many devices in one message to a Flower node, which keeps nothing: their state travels with them."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Self

import msgspec
from flwr.app import Context, Message
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid

from fedtier.common.protocol.messages import pack, unpack
from fedtier.common.runtime.threads import one_core
from fedtier.common.storage.names import device_scope
from fedtier.common.storage.store import ChildKey, MemoryStore, Scope, Store
from fedtier.link.flower.messages import ThinGrid, answer, body_of, instruction, node_id, record
from fedtier.simulation.flower.nodes import Check, ask, failure
from fedtier.simulation.grids import DeviceGrid, Fleet

BATCH_BYTES = 1 << 26  # of dense weights for the devices of one message


class Batch(msgspec.Struct, frozen=True):
    """Equal values travel once: most devices are sent the same request, and hold the same model."""

    values: list[bytes]
    bodies: dict[str, int]  # by device, the place of its request or reply in `values`
    state: dict[str, int]  # the same by key of the store; an empty value is a removal

    @classmethod
    def of(cls, bodies: Mapping[str, bytes], state: Iterable[tuple[str, bytes]]) -> Self:
        places: dict[bytes, int] = {}
        sent = {name: places.setdefault(body, len(places)) for name, body in bodies.items()}
        kept = {key: places.setdefault(value, len(places)) for key, value in state}
        return cls(list(places), sent, kept)


def _served(batch: Batch, fleet: Fleet, together: int) -> Batch:
    before = {key: batch.values[place] for key, place in batch.state.items()}
    store = MemoryStore(before)
    devices = [fleet.node(name, Scope(store, device_scope(name))) for name in batch.bodies]
    requests = [instruction(record(batch.values[place]), node_id(name)) for name, place in batch.bodies.items()]
    replies = {r.metadata.src_node_id: body_of(r) for r in DeviceGrid(devices, together).send_and_receive(requests)}
    changed = ((key, store.get(key, b"")) for key in before | store if store.get(key) is not before.get(key))
    return Batch.of({name: replies[node_id(name)] for name in batch.bodies}, changed)


def batch_app(fleet: Callable[[], Fleet], together: int) -> ClientApp:
    """`fleet` is called for every message, so it should cache."""
    app = ClientApp()

    @app.train()
    def train(message: Message, context: Context) -> Message:
        try:
            with one_core():
                return answer(message, pack(_served(unpack(body_of(message), Batch), fleet(), together)))
        except Exception as error:
            return failure(message, error)

    return app


class BatchGrid(ThinGrid):
    """Splits the devices that are asked into chunks for Flower's nodes. Any node can train any device."""

    def __init__(
        self, grid: Grid, nodes: Sequence[int], sizes: Mapping[str, int], parameters: int, store: Store, check: Check
    ) -> None:
        """`sizes` are the devices' numbers of rows."""
        super().__init__()
        self._grid, self._nodes, self._sizes, self._store, self._check = grid, nodes, sizes, store, check
        self._names = {node_id(name): name for name in sizes}
        self._most = max(1, BATCH_BYTES // (4 * parameters))

    def get_node_ids(self) -> list[int]:
        return list(self._names)

    def send_and_receive(self, messages: Iterable[Message], *, timeout: float | None = None) -> list[Message]:
        asked = {self._names[message.metadata.dst_node_id]: message for message in messages}
        names, nodes = sorted(asked, key=self._sizes.__getitem__), self._nodes  # so that chunks get equal work
        count = min(len(names), len(nodes) * math.ceil(len(names) / self._most / len(nodes)))
        chunks = [names[first::count] for first in range(count)]
        replies = []
        for start in range(0, count, 2 * len(nodes)):  # few at a time, for their state is in memory meanwhile
            wave = chunks[start : start + 2 * len(nodes)]
            theirs = [
                self._message({n: asked[n] for n in chunk}, nodes[i % len(nodes)]) for i, chunk in enumerate(wave)
            ]
            called = [chunk[0] if len(chunk) == 1 else f"{chunk[0]} and {len(chunk) - 1} more" for chunk in wave]
            for reply in ask(self._grid, theirs, called, self._check):
                batch = unpack(body_of(reply), Batch)
                for key, place in batch.state.items():
                    self._store.put(key, batch.values[place] or None)
                replies += [answer(asked[name], batch.values[place]) for name, place in batch.bodies.items()]
        return replies

    def _message(self, chunk: Mapping[str, Message], node: int) -> Message:
        keys = (f"{device_scope(name)}/{key}" for name in chunk for key in ChildKey)
        state = ((key, value) for key in keys if (value := self._store.get(key)))
        return instruction(record(pack(Batch.of({name: body_of(m) for name, m in chunk.items()}, state))), node)
