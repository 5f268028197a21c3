"""Devices on Flower's own nodes: what a node does with a message, and how the server finds and reaches it."""

import time
from collections.abc import Callable, Iterable, Sequence

from flwr.app import ConfigRecord, Context, Error, Message, MessageType, RecordDict
from flwr.clientapp import ClientApp
from flwr.common.constant import NUM_PARTITIONS_KEY, PARTITION_ID_KEY, ErrorCode
from flwr.serverapp import Grid

from fedtier.common.errors import InputError, RunError
from fedtier.common.protocol.messages import Request, pack, unpack
from fedtier.common.runtime.threads import one_thread_per_operation
from fedtier.common.storage.names import device_scope
from fedtier.common.storage.store import ChildKey, Scope, Store
from fedtier.link.flower.context_store import ContextStore
from fedtier.link.flower.messages import ThinGrid, answer, body_of, instruction, node_id, wait_for_nodes
from fedtier.simulation.grids import Fleet

Check = Callable[[], None]  # raises if there is no use in waiting any longer


def device_app(fleet_of: Callable[[Context, int, bool], Fleet]) -> ClientApp:
    """`fleet_of` gets the number of devices and `NodeGrid`'s `released` with every message, so it should cache."""
    app = ClientApp()

    @app.query()
    def introduce(message: Message, context: Context) -> Message:
        place = {k: v for k, v in context.node_config.items() if k in (PARTITION_ID_KEY, NUM_PARTITIONS_KEY)}
        return Message(RecordDict({"place": ConfigRecord({**place})}), reply_to=message)

    @app.train()
    def train(message: Message, context: Context) -> Message:
        try:
            with one_thread_per_operation():
                told = message.content.config_records["fleet"]
                fleet = fleet_of(context, int(str(told["devices"])), bool(told["released"]))
                name = list(fleet.rows)[int(context.node_config[PARTITION_ID_KEY])]
                store, saved = ContextStore(context.state), message.content.config_records.get("state")
                for key, value in (saved or {}).items():
                    store.put(key, value if isinstance(value, bytes) else None)
                store.changed.clear()
                reply = answer(message, pack(fleet.node(name, store).reply(unpack(body_of(message), Request))))
                if saved is not None:
                    reply.content["state"] = store.changed
                return reply
        except Exception as error:
            return failure(message, error)

    return app


def failure(message: Message, error: Exception) -> Message:
    """An error as a reply. If it were raised, its cause would be buried in Ray's traceback."""
    return Message(Error(ErrorCode.CLIENT_APP_RAISED_EXCEPTION, f"{type(error).__name__}: {error}"), reply_to=message)


def ask(grid: Grid, messages: Sequence[Message], names: Sequence[str], check: Check = lambda: None) -> list[Message]:
    """What each node replies, in order. Flower's `send_and_receive` could not be left early."""
    ids = list(grid.push_messages(messages)) if messages else []
    if len(ids) < len(messages) or not all(ids):
        raise RunError("Flower did not take a message, so a node has left. Start it again, then run again to resume.")
    waiting, began = dict(zip(ids, names, strict=True)), time.monotonic()
    replies: dict[str, Message] = {}
    while waiting:
        check()
        time.sleep(min(1.0, 0.003 + (time.monotonic() - began) / 50))
        for reply in grid.pull_messages(list(waiting)):
            name = waiting.pop(reply.metadata.reply_to_message_id)
            if reply.has_error():
                raise RunError(
                    f"{name} failed: {str(reply.error.reason)[-1000:].rstrip('.')}. "
                    "Finished rounds are saved: put that right and run again."
                )
            replies[reply.metadata.reply_to_message_id] = reply
    return [replies[key] for key in ids]


def find_devices(grid: Grid, devices: int | None) -> list[int]:
    """Flower's node ids by partition-id. With no `devices`: `num-partitions`, or else as many as are connected."""
    found: dict[int, int] = {}
    while not found or not found.keys() >= set(range(devices or len(found))):
        if found and not devices:
            raise InputError(
                f"the SuperNodes have the partition-ids {sorted(found)}. Number them from 0 with no gaps, "
                "or set topology.devices to wait for the others."
            )
        connected = wait_for_nodes(grid, len(found) + 1)
        new = sorted(set(connected) - set(found.values()))
        queries = [instruction(RecordDict(), node, MessageType.QUERY) for node in new]
        for node, reply in zip(new, ask(grid, queries, [f"SuperNode {node}" for node in new]), strict=True):
            place = reply.content.config_records["place"]
            partition, total = place.get(PARTITION_ID_KEY), place.get(NUM_PARTITIONS_KEY)
            if not isinstance(partition, int) or partition < 0 or partition in found:
                raise InputError(
                    f"SuperNode {node} has partition-id {partition!r:.40}. "
                    "Start each with a number of its own, from 0: --node-config partition-id=N."
                )
            found[partition] = node
            if isinstance(total, int):
                devices = devices or total
                if devices > total:
                    raise InputError(
                        f"topology.devices = {devices}, but Flower has {total} SuperNodes. Lower it, "
                        f"or simulate with --federation-config num-supernodes={devices}."
                    )
    return [found[partition] for partition in range(devices or len(found))]


class NodeGrid(ThinGrid):
    """Flower's Grid with each device under `node_id(name)`: Flower's own ids are new in every run."""

    def __init__(
        self, grid: Grid, nodes: Sequence[int], names: Iterable[str], store: Store | None, *, released: bool = False
    ) -> None:
        """Simulated nodes are new in every run, so their state is copied to `store`. Real ones get None.

        `released` tells nodes that read the CONFIG themselves that release 0.1 began the run, and encoded its rows.
        """
        super().__init__()
        self._store, self._restored = store, set[str]()
        self._grid, self._released = grid, released
        self._names = {node_id(name): name for name in names}
        self._nodes = dict(zip(self._names, nodes, strict=True))

    def get_node_ids(self) -> list[int]:
        return list(self._nodes)

    def send_and_receive(self, messages: Iterable[Message], *, timeout: float | None = None) -> list[Message]:
        ours, fleet = list(messages), ConfigRecord({"devices": len(self._nodes), "released": self._released})
        names, theirs = [self._names[message.metadata.dst_node_id] for message in ours], []
        for message, name in zip(ours, names, strict=True):
            content = RecordDict({**message.content, "fleet": fleet})
            if self._store:
                content["state"] = self._saved(Scope(self._store, device_scope(name)), name)
            theirs.append(instruction(content, self._nodes[message.metadata.dst_node_id]))
        replies = [reply.content for reply in ask(self._grid, theirs, names)]
        for name, content in zip(names, replies, strict=True):
            for key, value in content.config_records.get("state", ConfigRecord()).items():
                if self._store and isinstance(value, bytes):
                    Scope(self._store, device_scope(name)).put(key, value or None)
        return [Message(content, reply_to=message) for message, content in zip(ours, replies, strict=True)]

    def _saved(self, store: Store, name: str) -> ConfigRecord:
        """What a node must be given back: everything with its first message, then nothing."""
        keys = [] if name in self._restored else list(ChildKey)
        self._restored.add(name)
        return ConfigRecord({key: value for key in keys if (value := store.get(key))})
