"""A large model's way down and a large update's way up, over the real link."""

import numpy as np
import pytest

from fedtier.common.compression.outbox import Draft, Outgoing, received
from fedtier.common.compression.serialising import content_of_weights, decode_weights
from fedtier.common.compression.update import Update, Weights
from fedtier.common.errors import MalformedError
from fedtier.common.model.layout import Layout
from fedtier.common.protocol.messages import Reply, Request, RoundId, as_field, pack, packed_content, unpack
from fedtier.link.flower.messages import reply_in
from fedtier.link.grpc.connection import Payload
from fedtier.link.grpc.frames import Start
from tests.deployment.fleet import until
from tests.large import allocated, open_in, resident
from tests.link.wires import ask

VALUES, NO_BUFFERS = np.arange(1 << 19, dtype=np.float32), np.empty(0)
LAYOUT = Layout.of_arrays({"weight": VALUES}, ["*"])


def request_with(model, frozen=None):
    return Request("0123abcd", RoundId(1), as_field(model), frozen=frozen and as_field(frozen))


def reply_with(values):
    return Reply(RoundId(1), "update", Draft(Outgoing(Update(values, None, NO_BUFFERS), LAYOUT, None), None).in_reply())


def test_a_message_in_pieces_has_the_bytes_of_a_joined_one(scaled_down):
    model = content_of_weights(Weights(VALUES, NO_BUFFERS), LAYOUT)
    assert bytes(packed_content(request_with(model, model))) == pack(request_with(bytes(model), bytes(model)))
    assert bytes(packed_content(reply_with(VALUES))) == pack(reply_with(VALUES))


def test_neither_end_copies_the_weights_on_either_way(wires, spilling):
    link = wires.child(grid := wires.grid(), "a")

    def there_and_back():
        ask(grid, "a", packed_content(request_with(content_of_weights(Weights(VALUES, NO_BUFFERS), LAYOUT))))
        payload = until(lambda: link.request)
        weights = decode_weights(unpack(payload.body, Request).model, LAYOUT)
        link.reply(payload, packed_content(reply_with(weights.parameters)))
        (reply,) = until(lambda: grid.pull_messages(["a"]))
        return payload, reply, received(reply_in(reply), LAYOUT)

    (*_, update), peak = allocated(there_and_back)
    assert peak < VALUES.nbytes / 4 and resident(spilling) == [0, 0]  # a file for each message
    assert np.array_equal(update.values, VALUES)


@pytest.mark.parametrize(
    "events", [("withdraw", "hang up"), ("hang up", "withdraw"), ("hang up", "ask anew"), ("withdraw", "finish")]
)
def test_a_reply_that_is_no_longer_awaited_gives_its_room_back(wires, spilling, events):
    raw = wires.raw(grid := wires.grid(), "a")
    ask(grid, "a")
    *frames, last = Payload.of(VALUES.tobytes(), raw.next(Start).digest).frames(0)
    raw.send(*frames)
    peer = grid.peers["a"]
    until(lambda: open_in(spilling))
    actions = {
        "withdraw": lambda: (grid.withdraw(), until(lambda: not peer.request)),
        "hang up": lambda: (raw.hang_up(), until(lambda: not peer.connection)),
        "ask anew": lambda: ask(grid, "a", b"the next round"),
        "finish": lambda: (raw.send(last), until(lambda: not peer.busy)),
    }
    for event in events:
        actions[event]()
    until(lambda: not open_in(spilling), 5)


@pytest.mark.parametrize("at", [0, 12_345, -1])
def test_every_block_of_a_large_update_is_checked(spilling, at):
    (values := VALUES.copy())[at] = np.nan
    with pytest.raises(MalformedError, match="not finite"):
        received(unpack(pack(reply_with(values)), Reply), LAYOUT)
