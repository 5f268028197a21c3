"""Between a model's updates and weights, and the codec's packets."""

import numpy as np

from fedtier.common.compression.codec import Packet, checked_buffers, decode_packet, encode_packet, packet_content
from fedtier.common.compression.update import Update, Weights, finite
from fedtier.common.compression.zstd import zstd
from fedtier.common.errors import MalformedError
from fedtier.common.model.layout import Layout
from fedtier.common.protocol.messages import unsqueeze
from fedtier.common.runtime.arrays import to_numpy, zeros
from fedtier.common.storage.content import Pieces


def update_of(packet: Packet, layout: Layout) -> Update:
    values, positions = packet.entries(layout.wire)
    places = None if positions is None else layout.on_host(positions)
    return Update(layout.on_host(values), places, layout.on_host(packet.buffers)).placed(layout.device)


def as_sent(update: Update, layout: Layout) -> Update:
    """A sparse update travels dense if that is no larger."""
    if update.positions is None or layout.wire.packet_size(0, len(update.values), 0) < layout.wire.dense_size:
        return update
    return Update(update.add_to(zeros(layout.size, update.values)), None, update.buffers)


def encode(update: Update, layout: Layout) -> bytes:
    """Exactly. The positions of a sparse update must ascend."""
    return encode_packet(_packet(update, layout), layout.wire)


def content_of(update: Update, layout: Layout) -> bytes | Pieces:
    """As `encode`, without a copy of a large update."""
    return packet_content(_packet(update, layout), layout.wire)


def _packet(update: Update, layout: Layout) -> Packet:
    update = as_sent(update, layout)
    places = None if update.positions is None else to_numpy(update.positions)
    values = np.ascontiguousarray(to_numpy(update.values))
    return Packet(values, places, to_numpy(update.buffers))


def decode(data: bytes | memoryview, layout: Layout) -> Update:
    return update_of(decode_packet(data, layout.wire), layout)


def well_formed(update: Update, layout: Layout) -> Update:
    """For an update that did not come through the codec: the update itself, if its values can be computed with."""
    if not finite(update.values):
        raise MalformedError("a value is not finite")
    checked_buffers(to_numpy(update.buffers), layout.wire)
    return update


def encode_weights(weights: Weights, layout: Layout) -> bytes:
    return bytes(content_of_weights(weights, layout))


def content_of_weights(weights: Weights, layout: Layout) -> bytes | Pieces:
    """A whole model is a dense update to nothing."""
    return content_of(Update(weights.parameters, None, weights.buffers), layout)


def shrink(encoded: bytes) -> bytes:
    """Encoded weights, losslessly and no longer. Every fourth byte is mostly an exponent, and those vary little."""
    odd = len(encoded) % 4
    planes = np.frombuffer(encoded, np.uint8, offset=odd).reshape(-1, 4).T.tobytes()
    return min(encoded, zstd.compress(encoded[:odd] + planes, 1), key=len)


def _unshrink(data: bytes | memoryview, size: int) -> bytes:
    planes, odd = unsqueeze(bytes(data), size), size % 4
    if len(planes) != size:
        raise MalformedError("the model is not whole")
    return planes[:odd] + np.stack(list(np.frombuffer(planes, np.uint8, offset=odd).reshape(4, -1)), axis=1).tobytes()


def decode_weights(data: bytes | memoryview, layout: Layout) -> Weights:
    """Shrunk or not, which the length tells."""
    if len(data) < layout.wire.dense_size:
        data = _unshrink(data, layout.wire.dense_size)
    update = decode(data, layout)
    if update.positions is not None:
        raise MalformedError("the model is not whole")
    return Weights(update.values, update.buffers)
