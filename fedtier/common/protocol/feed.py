"""A parent's side of the way down: the models that it has sent out, as a path of changes.

The server's models are *lasting*: every child keeps the latest that it has seen. An edge passes the server's changes
on as they are, and adds *passing* ones of its own for its later edge rounds, which the next server round discards.
"""

import copy
import hashlib
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import msgspec
import numpy as np

from fedtier.common.compression.serialising import content_of_weights, shrink
from fedtier.common.compression.update import Weights
from fedtier.common.model.layout import Layout
from fedtier.common.protocol.messages import Route, pack, unpack
from fedtier.common.runtime.arrays import to_numpy
from fedtier.common.storage.content import Pieces
from fedtier.common.storage.spill import in_blocks
from fedtier.common.storage.store import ParentKey, Store


def full_digest(weights: Weights) -> bytes:
    digest = hashlib.sha256()
    for (block,) in in_blocks(np.ascontiguousarray(to_numpy(weights.parameters))):
        digest.update(block.data)
    digest.update(to_numpy(weights.buffers).tobytes())
    return digest.digest()


def digest_of_weights(weights: Weights) -> bytes:
    """The short name of a model. A parent could find two that collide, so secure sums use `full_digest`."""
    return full_digest(weights)[:16]


class _Path(msgspec.Struct):
    digests: list[bytes] = []  # of the first model, and after each change; empty where this node never saw one
    lasting: int = 0  # changes that lead to the last lasting model
    first: bytes = b""  # the digest that the path began with
    dropped: int = 0  # changes taken off the front, so that each keeps its key in the store


@dataclass(frozen=True)
class ModelSync:
    model: bytes | Pieces  # the lasting model whole, or nothing
    route: Route


class Feed:
    def __init__(self, layout: Layout, *, shrunk: bool) -> None:
        """`shrunk`: a whole model travels seldom, so it is worth the time to make it smaller."""
        self._layout, self._shrunk, self._path = layout, shrunk, _Path()
        self._changes: list[bytes] = []
        self._stored: dict[int, bytes] = {}
        self._whole: Weights | bytes = b""  # the lasting model, encoded when first needed

    @property
    def first(self) -> bytes:
        return self._path.first

    @property
    def tip(self) -> bytes:
        return self._path.digests[-1] if self._path.digests else b""

    @property
    def anchor(self) -> bytes:
        """The digest of the lasting model."""
        return self._path.digests[self._path.lasting] if self._path.digests else b""

    def follow(self, base: bytes, changes: Sequence[bytes], digest: bytes, weights: Weights) -> None:
        """Make `weights` the lasting model. `changes` led to it from `base`; with none, no path does."""
        path = self._path
        del path.digests[path.lasting + 1 :], self._changes[path.lasting :]
        if digest != self.anchor:
            if not changes or base != self.anchor:
                path.digests, self._changes = [base if changes else digest], []
                path.first = path.first or path.digests[0]
            self._changes += changes
            path.digests += [*[b""] * (len(changes) - 1), digest] if changes else []
        # A path that is longer than the model is of no use to anyone.
        total = sum(map(len, self._changes))
        while total > self._layout.wire.dense_size:
            total -= len(self._changes.pop(0))
            del path.digests[0]
            path.dropped += 1
        path.lasting, self._whole = len(self._changes), weights

    def extend(self, change: bytes, weights: Weights) -> None:
        """Add a passing change, which leads to `weights`."""
        self._changes.append(change)
        self._path.digests.append(digest_of_weights(weights))

    def delivery(self, holds: Collection[bytes]) -> ModelSync:
        """For a child that holds these models: the changes since the latest of them, or the model if smaller."""
        digests, lasting = self._path.digests, self._path.lasting
        at = max((i for i, digest in enumerate(digests) if digest and digest in holds), default=None)
        behind = sum(map(len, self._changes[at:lasting]))
        model: bytes | Pieces = b""
        # Trained weights do not shrink to a quarter, so a short path need not be compared.
        if at is None or (4 * behind > self._layout.wire.dense_size and behind > len(self._model())):
            at, model = lasting, self._model()
        changes = tuple(self._changes[at:])
        base, anchor = digests[at] if changes else None, self.anchor if self.anchor != self.tip else None
        return ModelSync(model, Route(self.tip, base, changes, max(0, lasting - at), anchor))

    def _model(self) -> bytes | Pieces:
        if isinstance(self._whole, Weights):
            encoded = content_of_weights(self._whole, self._layout)
            if not self._shrunk:  # then it is a plain copy, which is not worth its room
                return encoded
            self._whole = shrink(bytes(encoded))
        return self._whole

    def copy(self) -> "Feed":
        other = copy.copy(self)
        other._path, other._changes = copy.deepcopy(self._path), list(self._changes)
        return other

    def save(self, store: Store) -> None:
        wanted = dict(enumerate(self._changes, self._path.dropped))
        for number in self._stored.keys() | wanted.keys():
            if self._stored.get(number) is not wanted.get(number):
                store.put(f"{ParentKey.FEED}/{number}", wanted.get(number))
        self._stored = wanted
        store.put(ParentKey.FEED, pack(self._path))

    def restore(self, store: Store) -> None:
        """The lasting model itself comes with the next `follow` or `resume`."""
        self._path = unpack(store.get(ParentKey.FEED) or pack(_Path()), _Path)
        numbers = range(self._path.dropped, self._path.dropped + len(self._path.digests) - 1)
        self._stored = {number: store.get(f"{ParentKey.FEED}/{number}") or b"" for number in numbers}
        self._changes = list(self._stored.values())

    def resume(self, lasting: Weights) -> None:
        self._whole = lasting

    def release(self) -> None:
        """Let go of the lasting model, which no child is sent before the next `follow` or `resume`."""
        self._whole = b""
