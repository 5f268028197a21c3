"""Our requests and replies inside Flower's `Message`, and the least that a `Grid` must do to carry them."""

import time
from abc import abstractmethod
from collections.abc import Iterable, Mapping
from contextlib import suppress

from flwr.app import Array, ArrayRecord, Message, MessageType, RecordDict
from flwr.common.constant import SUPERLINK_NODE_ID
from flwr.serverapp import Grid
from flwr.supercore.run import Run
from flwr.supercore.task_identity import TaskIdentity

from fedtier.common.errors import MalformedError, RunError
from fedtier.common.protocol.messages import Reply, pack, packed_size, unpack
from fedtier.common.runtime.seeds import derive
from fedtier.common.storage.content import Content, contiguous
from fedtier.common.storage.spill import is_spilling

KEY = "fedtier"


def node_id(name: str) -> int:
    """The id under which our Grids know a node."""
    return derive("node", name)


def record(body: Content) -> RecordDict:
    """Wrap the bytes as an array, because Flower's own transport cuts only arrays into chunks."""
    if is_spilling() and not isinstance(body, bytes):  # in a deployed node, where only our link carries it
        return _holding(_Uncopied(body))
    return _holding(Array("uint8", (len(body),), KEY, bytes(body)))


def _holding(array: Array) -> RecordDict:
    arrays = ArrayRecord()
    arrays[KEY] = array  # the constructor would read its bytes
    return RecordDict({KEY: arrays})


class _Uncopied(Array):
    """A large message that stays where it is: in views of the weights, or on disk."""

    def __init__(self, body: Content) -> None:
        self.dtype, self.shape, self.stype, self.body = "uint8", (len(body),), KEY, body

    @property
    def data(self) -> bytes:  # type: ignore[override]
        return bytes(self.body)


def _array_in(message: Message) -> Array:
    """Not through `array_records`, a view that refers to itself and so keeps the bytes until a garbage collection."""
    arrays = message.content.get(KEY)
    if not isinstance(arrays, ArrayRecord) or KEY not in arrays:
        raise MalformedError("not a message of fedtier's")
    return arrays[KEY]


def body_of(message: Message) -> bytes:
    return _array_in(message).data


def content_in(message: Message) -> Content:
    """As `body_of`, but never a copy."""
    array = _array_in(message)
    return array.body if isinstance(array, _Uncopied) else array.data


def instruction(content: RecordDict, node: int, kind: str = MessageType.TRAIN) -> Message:
    with suppress(RuntimeError):
        return Message(content, node, kind)
    # Outside Flower's runtime, nothing has said who is sending.
    TaskIdentity.task_id, TaskIdentity.run_id, TaskIdentity.node_id = 1, 1, SUPERLINK_NODE_ID
    return Message(content, node, kind)


def answer(message: Message, body: Content) -> Message:
    return Message(record(body), reply_to=message)


class _Unpacked(Array):
    """A reply whose bytes are made only if someone reads them."""

    def __init__(self, reply: Reply) -> None:
        self.dtype, self.shape, self.stype, self.reply = "uint8", (packed_size(reply),), KEY, reply

    @property
    def data(self) -> bytes:  # type: ignore[override]
        return pack(self.reply)


def answer_in_process(message: Message, reply: Reply) -> Message:
    """As `answer`, but a parent in this process gets the very update, which then never leaves its processor."""
    return Message(_holding(_Unpacked(reply)), reply_to=message)


def reply_in(message: Message) -> Reply:
    array = _array_in(message)
    return array.reply if isinstance(array, _Unpacked) else unpack(contiguous(content_in(message)), Reply)


def size_of(content: RecordDict) -> int:
    arrays = (array for record in content.values() if isinstance(record, ArrayRecord) for array in record.values())
    return sum(array.shape[0] if isinstance(array, _Unpacked | _Uncopied) else len(array.data) for array in arrays)


def wait_for_nodes(grid: Grid, count: int, seconds: float = 300) -> list[int]:
    """The ids of at least `count` nodes. Flower starts a ServerApp before its nodes have registered."""
    end = time.monotonic() + seconds
    while len(nodes := list(grid.get_node_ids())) < count:
        if time.monotonic() > end:
            raise RunError(
                f"{len(nodes)} of {count} nodes connected in {seconds:g} s. Start more, or lower topology.devices."
            )
        time.sleep(0.05)
    return nodes


class ThinGrid(Grid):
    """A Grid given by `get_node_ids` and `send_and_receive` alone."""

    def __init__(self) -> None:
        self._run = Run.create_empty(1)
        self._replies: dict[str, Message] = {}
        self._pushed = 0

    @abstractmethod
    def get_node_ids(self) -> Iterable[int]: ...

    @abstractmethod
    def send_and_receive(self, messages: Iterable[Message], *, timeout: float | None = None) -> list[Message]: ...

    def set_run(self, run: Run) -> None:
        self._run = run

    @property
    def run(self) -> Run:
        return self._run

    def create_message(
        self, content: RecordDict, message_type: str, dst_node_id: int, group_id: str, ttl: float | None = None
    ) -> Message:
        return instruction(content, dst_node_id, message_type)

    def push_messages(self, messages: Iterable[Message]) -> list[str]:
        """Returns when the replies are in."""
        batch = list(messages)
        for message in batch:
            self._pushed += 1
            message.metadata.__dict__["_message_id"] = str(self._pushed)  # as Flower's own Grids do: it has no setter
        self._replies |= {reply.metadata.reply_to_message_id: reply for reply in self.send_and_receive(batch)}
        return [message.metadata.message_id for message in batch]

    def pull_messages(self, message_ids: Iterable[str]) -> list[Message]:
        return [self._replies.pop(key) for key in message_ids if key in self._replies]


class NamedNodes(ThinGrid):
    """A Grid that only says who is there. Someone else carries the messages."""

    def __init__(self, ids: Mapping[str, int]) -> None:
        super().__init__()
        self.ids = ids

    def get_node_ids(self) -> list[int]:
        return list(self.ids.values())

    def send_and_receive(self, messages: Iterable[Message], *, timeout: float | None = None) -> list[Message]:
        return []
