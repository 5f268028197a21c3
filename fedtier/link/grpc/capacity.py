"""How many children a parent has room for. Each connection is an open file, and the system limits those."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Self

MAX_CHILDREN = 50_000
_ENOUGH_FILES = 1 << 16
_OWN_FILES = 128  # for checkpoints, data, the live page and metrics
_SPARE_CONNECTIONS = 16  # on which a child can be told that there is no room


def raise_file_limit() -> int:
    """Raise the soft limit on open files as far as is needed and allowed, and return it."""
    try:
        import resource
    except ImportError:  # Windows, where sockets do not count as files
        return _ENOUGH_FILES
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    soft, wanted = (_ENOUGH_FILES if limit == resource.RLIM_INFINITY else min(limit, _ENOUGH_FILES) for limit in limits)
    while wanted > soft:
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, limits[1]))
            return wanted
        wanted //= 2  # macOS reports no hard limit, but has one
    return soft


@dataclass(frozen=True)
class Capacity:
    files: int
    connections: int  # further ones are closed at once, so that many children dialling together cannot use up the files
    children: int

    @classmethod
    def of(cls, files: int) -> Self:
        connections = files - min(_OWN_FILES, files // 2)
        return cls(files, connections, connections - min(_SPARE_CONNECTIONS, connections // 4))
