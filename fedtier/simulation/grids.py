"""Grids whose nodes live in this process."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from flwr.app import Message
from flwr.serverapp import Grid

from fedtier.client.foreign import ForeignClient
from fedtier.client.local import Prepared, finish
from fedtier.client.node import DeviceNode
from fedtier.common.protocol.messages import Reply, Request, unpack
from fedtier.common.protocol.run_setup import RunSetups
from fedtier.common.runtime.threads import each, split_evenly
from fedtier.common.storage.store import Store
from fedtier.common.task.examples import Rows
from fedtier.common.training.job import Trained
from fedtier.common.training.trainer import train
from fedtier.edge.node import Edge
from fedtier.link.flower.messages import ThinGrid, answer_in_process, body_of, node_id
from fedtier.link.flower.poll import Exchange, Poll, ask_everyone
from fedtier.link.pki.signing import SimulatedSigner

Finish = Callable[[Sequence[Prepared], Sequence[Trained]], list[Reply]]


@dataclass(frozen=True)
class Fleet:
    """What a process loads once, to stand in for any device."""

    rows: Mapping[str, Rows]
    paths: Mapping[str, str | None]  # of the devices that are the user's own clients
    setups: RunSetups
    tests: Mapping[str, Rows] = field(default_factory=dict)  # of the devices that were given their own
    _clients: dict[str, ForeignClient] = field(default_factory=dict)

    def node(self, name: str, store: Store, kind: Callable[..., DeviceNode] = DeviceNode) -> DeviceNode:
        if not (make := self.setups.own.client):
            node = kind(name, self.rows[name], store, self.setups)
            node.test = self.tests.get(name)
        else:
            client = self._clients.setdefault(name, ForeignClient(name, self.paths[name], make))
            node = kind(name, client, store, self.setups)
        node.participant.signer = SimulatedSigner(name)
        return node


class DeviceGrid(ThinGrid):
    """Splits the devices that are asked into chunks. A thread prepares, trains and finishes one at a time."""

    def __init__(self, devices: Sequence[DeviceNode], together: int, finish: Finish = finish) -> None:
        super().__init__()
        self.devices, self._finish = {node_id(device.name): device for device in devices}, finish
        self._chunk_size = together

    def get_node_ids(self) -> list[int]:
        return list(self.devices)

    def send_and_receive(self, messages: Iterable[Message], *, timeout: float | None = None) -> list[Message]:
        asked = [(m, self.devices[m.metadata.dst_node_id], unpack(body_of(m), Request)) for m in messages]
        # Those with the same model share work, and those of a size take equally many steps.
        asked.sort(key=lambda one: (one[2].route.digest, -one[1].size, one[1].name))
        chunks = each(self._fit, split_evenly(asked, self._chunk_size))
        return [reply for chunk in chunks for reply in chunk]

    def _fit(self, chunk: Sequence[tuple[Message, DeviceNode, Request]]) -> list[Message]:
        steps = [device.prepare(request) for _, device, request in chunk]
        prepared = [step for step in steps if isinstance(step, Prepared)]
        finished = iter(self._finish(prepared, train([step.job for step in prepared])) if prepared else ())
        replies = [step if isinstance(step, Reply) else next(finished) for step in steps]
        return [
            answer_in_process(message, device.with_scores(reply))
            for (message, device, _), reply in zip(chunk, replies, strict=True)
        ]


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
            replies += [
                answer_in_process(running.pop(edge), step) for edge, step in steps.items() if isinstance(step, Reply)
            ]
            ask_everyone([step for step in steps.values() if isinstance(step, Poll)], self._devices)
        return replies


def _advance(exchange: Exchange[Reply]) -> Poll | Reply:
    """An edge's next poll of its devices, or at last its reply."""
    try:
        return next(exchange)
    except StopIteration as end:
        reply: Reply = end.value
        return reply
