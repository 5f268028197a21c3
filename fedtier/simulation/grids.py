"""Grids whose nodes live in this process."""

import itertools
from collections.abc import Iterable, Sequence

from flwr.app import Message
from flwr.serverapp import Grid

from fedtier.client.device import Device, Prepared
from fedtier.common.protocol import Reply, Request, pack, unpack
from fedtier.common.threads import each
from fedtier.common.training import train
from fedtier.edge.node import Edge
from fedtier.link.messages import ThinGrid, answer, body_of, node_id
from fedtier.link.poll import Exchange, Poll, ask_everyone

GROUP_BYTES = 1 << 25  # of weights in training at once
GROUP_DEVICES = 1024


class DeviceGrid(ThinGrid):
    """Trains the devices asked in a round together."""

    def __init__(self, devices: Sequence[Device], parameters: int) -> None:
        super().__init__()
        self._devices = {node_id(device.name): device for device in devices}
        self._group = min(GROUP_DEVICES, max(2, GROUP_BYTES // (4 * parameters)))

    def get_node_ids(self) -> list[int]:
        return list(self._devices)

    def send_and_receive(self, messages: Iterable[Message], *, timeout: float | None = None) -> list[Message]:
        waiting = iter(messages)
        groups = iter(lambda: list(itertools.islice(waiting, self._group)), [])
        return [reply for group in groups for reply in self._fit(group)]

    def _fit(self, messages: list[Message]) -> list[Message]:
        devices = [self._devices[message.metadata.dst_node_id] for message in messages]
        steps = [
            device.prepare(unpack(body_of(message), Request)) for device, message in zip(devices, messages, strict=True)
        ]
        jobs = {i: step.job for i, step in enumerate(steps) if isinstance(step, Prepared)}
        trained = dict(zip(jobs, train(list(jobs.values())), strict=True))

        def finish(i: int) -> Message:
            step = steps[i]
            return answer(messages[i], pack(step if isinstance(step, Reply) else devices[i].finish(step, trained[i])))

        return each(finish, range(len(messages)))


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
