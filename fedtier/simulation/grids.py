"""Grids whose nodes live in this process."""

from collections.abc import Callable, Iterable, Sequence

from flwr.app import Message
from flwr.serverapp import Grid

from fedtier.client.device import Device
from fedtier.client.local import Prepared, finish
from fedtier.common.protocol import Reply, Request, pack, unpack
from fedtier.common.threads import each
from fedtier.common.training import train_then
from fedtier.common.update import Weights
from fedtier.edge.node import Edge
from fedtier.link.messages import ThinGrid, answer, body_of, node_id
from fedtier.link.poll import Exchange, Poll, ask_everyone

GROUP_BYTES = 1 << 27  # of the devices' rows and models that are prepared at once
GROUP_DEVICES = 1024
LEAST_DEVICES = 16  # to keep the cores busy
Finish = Callable[[Sequence[Prepared], Sequence[Weights]], list[Reply]]


class DeviceGrid(ThinGrid):
    """Trains the devices asked in a round together."""

    def __init__(self, devices: Sequence[Device], finish: Finish = finish) -> None:
        super().__init__()
        self._devices, self._finish = {node_id(device.name): device for device in devices}, finish

    def get_node_ids(self) -> list[int]:
        return list(self._devices)

    def send_and_receive(self, messages: Iterable[Message], *, timeout: float | None = None) -> list[Message]:
        replies: list[Message] = []
        group: list[tuple[Message, Prepared]] = []
        held: dict[int, int] = {}  # bytes, by the id of a tensor: devices share their edge's model
        for message in messages:
            step = self._devices[message.metadata.dst_node_id].prepare(unpack(body_of(message), Request))
            if isinstance(step, Reply):
                replies.append(answer(message, pack(step)))
                continue
            group.append((message, step))
            held |= {id(tensor): tensor.nbytes for tensor in (step.job.rows.x, step.job.start.parameters)}
            if len(group) == GROUP_DEVICES or (len(group) >= LEAST_DEVICES and sum(held.values()) > GROUP_BYTES):
                replies += self._fit(group)
                group, held = [], {}
        return replies + self._fit(group)

    def _fit(self, group: list[tuple[Message, Prepared]]) -> list[Message]:
        def finish(numbers: list[int], trained: list[Weights]) -> list[Message]:
            said = self._finish([group[i][1] for i in numbers], trained)
            return [answer(group[i][0], pack(reply)) for i, reply in zip(numbers, said, strict=True)]

        return train_then([step.job for _, step in group], finish)


class EdgeGrid(ThinGrid):
    """Edges over one Grid of devices. They go through their rounds in step, so their messages travel together."""

    def __init__(self, edges: Sequence[Edge], devices: Grid, *, in_turn: bool) -> None:
        super().__init__()
        self._edges = {node_id(edge.name): edge for edge in edges}
        self._devices, self._in_turn = devices, in_turn

    def get_node_ids(self) -> list[int]:
        return list(self._edges)

    def send_and_receive(self, messages: Iterable[Message], *, timeout: float | None = None) -> list[Message]:
        running = {self._edges[m.metadata.dst_node_id].reply(unpack(body_of(m), Request)): m for m in messages}
        replies = []
        while running:
            steps = dict(zip(running, each(_advance, list(running), in_turn=self._in_turn), strict=True))
            replies += [answer(running.pop(edge), step) for edge, step in steps.items() if isinstance(step, bytes)]
            ask_everyone([step for step in steps.values() if isinstance(step, Poll)], self._devices)
        return replies


def _advance(exchange: Exchange[Reply]) -> Poll | bytes:
    """An edge's next poll of its devices, or at last its reply."""
    try:
        return next(exchange)
    except StopIteration as end:
        return pack(end.value)
