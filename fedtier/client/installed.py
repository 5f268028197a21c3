"""The model file in a device's --state folder, and the previous one beside it."""

import logging
from contextlib import suppress

import msgspec

from fedtier.common.errors import InputError, UnfitError
from fedtier.common.model.saved import MODEL_FILE, PREVIOUS_FILE, file_digest, load_saved
from fedtier.common.protocol.messages import pack, unpack
from fedtier.common.storage.files import write_atomically, writing
from fedtier.common.storage.names import NodeKey
from fedtier.link.membership.child import Child

log = logging.getLogger(__name__)
REMEMBERED = 100


class _History(msgspec.Struct):
    digests: list[str] = []  # of the whole models that have been here, the last installed last
    replaced: str = ""  # the one that became the previous model at that installation
    issued: float = 0.0  # when the server that sent it was started


class Installed:
    def __init__(self) -> None:
        self._seen: object = None  # what the file looked like when it was last read

    def check(self, child: Child) -> None:
        """Tell the parent if the file is no longer the one that was installed, so that it sends the model again."""
        file, notice = child.place.state / MODEL_FILE, child.link.notice
        seen: list[object] = [notice and notice.issued]  # each start of a server has the file read anew
        with suppress(OSError):
            found = file.stat()
            seen += [found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns]
        if seen == self._seen:
            return
        self._seen, digest, final = seen, file_digest(file), child.link.holds
        if final and not final.withheld and not _whole(child, digest, _history(child).digests[-1:]):
            log.warning("%s is missing or has changed, so this device asks for the final model again", file)
            final = None
        child.link.model = digest
        child.hold(final)

    def install(self, child: Child, content: bytes) -> None:
        """What it notes is committed with the reply."""
        file, history = child.place.state / MODEL_FILE, _history(child)
        current, issued = file_digest(file), child.link.notice.issued if child.link.notice else 0.0
        digests, replaced = history.digests, history.replaced
        with writing(file):
            old = file.read_bytes() if current else b""
        if old != content:
            if current and (current, issued) == (replaced, history.issued):
                raise UnfitError("its previous model has been put back, and stays until the server is started again")
            if _whole(child, current, digests):
                write_atomically(file.with_name(PREVIOUS_FILE), old)
                digests, replaced = [*digests, current], current
            write_atomically(file, content)
        child.link.model = digest = file_digest(file)
        digests = [*(other for other in dict.fromkeys(digests) if other != digest), digest][-REMEMBERED:]
        child.store.put(NodeKey.INSTALLED, pack(_History(digests, replaced, issued)))
        log.info("the final model is in %s, with digest %s", file, digest)


def _history(child: Child) -> _History:
    return unpack(child.store.get(NodeKey.INSTALLED) or pack(_History()), _History)


def _whole(child: Child, digest: str, known: list[str]) -> bool:
    """Whether the file is one of the `known` models. The first release noted none, so then it need only open."""
    if known:
        return digest in known
    try:
        load_saved(child.place.state)
    except InputError:
        return False
    return True
