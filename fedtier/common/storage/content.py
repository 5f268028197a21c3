"""The bytes of a message, a file or a stored value. Large ones are never joined: they stay views of the weights."""

from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

from fedtier.common.storage.spill import BLOCK_BYTES, LARGE_BYTES, evict


class Pieces:
    """Bytes that follow one another, each piece where it already is. Nothing may write to them meanwhile."""

    def __init__(self, views: Sequence[memoryview]) -> None:
        self.views, self._size = views, sum(map(len, views))

    def __len__(self) -> int:
        return self._size

    def __bytes__(self) -> bytes:
        return b"".join(self.views)

    @property
    def bulk_offset(self) -> int:
        """Where the longest piece begins."""
        sizes = [len(view) for view in self.views]
        return sum(sizes[: sizes.index(max(sizes))])


Content: TypeAlias = bytes | memoryview | Pieces


def assembled(parts: Sequence[Any]) -> bytes | Pieces:
    """`parts` are contents or contiguous arrays. A small whole is joined, which is quicker."""
    views = [view for part in parts for view in _views(part)]
    return b"".join(views) if sum(map(len, views)) < LARGE_BYTES else Pieces(views)


def _views(part: Any) -> Sequence[memoryview]:
    if isinstance(part, Pieces):
        return part.views
    return [view.cast("B")] if (view := memoryview(part)).nbytes else []


def contiguous(content: Content) -> bytes | memoryview:
    return bytes(content) if isinstance(content, Pieces) else content


def blocks_of(content: Content, size: int = 0, start: int = 0) -> Iterator[memoryview]:
    """From `start` on, in blocks of exactly `size` bytes, but for the last. What was read from disk is evicted."""
    size, read = size or BLOCK_BYTES, 0
    begun = b""  # a block that goes on in the next piece
    for whole in _views(content):
        view, start = whole[start:], max(0, start - len(whole))
        while len(begun) + len(view) >= size:
            block, view = view[: size - len(begun)], view[size - len(begun) :]
            yield memoryview(begun + block) if begun else block
            begun, read = b"", read + size
            if read >= BLOCK_BYTES:
                read = 0
                evict()
        if len(view) == len(content):  # all of it is one short block
            yield view
            return
        begun += view
    if begun:
        yield memoryview(begun)


def hashed(content: Content, digest: Any) -> bytes:
    """`digest` is a fresh object of `hashlib` or `xxhash`."""
    for block in (content,) if isinstance(content, bytes) else blocks_of(content):
        digest.update(block)
    return bytes(digest.digest())
