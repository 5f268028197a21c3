"""The model file in a device's --state folder, the previous one beside it, and the personal models of both."""

import logging
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import msgspec

from fedtier.common.errors import InputError, UnfitError
from fedtier.common.model.saved import (
    MODEL_FILE,
    PERSONAL_FILE,
    PREVIOUS_FILE,
    content_digest,
    file_digest,
    load_saved,
    personal_file,
)
from fedtier.common.protocol.messages import pack, unpack
from fedtier.common.storage.content import Content
from fedtier.common.storage.files import copy_atomically, has_content, write_atomically, writing
from fedtier.common.storage.names import NodeKey
from fedtier.link.membership.child import Child

log = logging.getLogger(__name__)
REMEMBERED = 100


class _Personal(msgspec.Struct):
    run: str  # the run that it was made for
    digest: str  # of its file


class _History(msgspec.Struct):
    digests: list[str] = []  # of the intact models that have been installed here, oldest first
    replaced: str = ""  # the one that became the previous model at that installation
    issued: float = 0.0  # when the server that sent it was started
    personal: dict[str, _Personal] = {}  # by the digest of the shared model


class Installed:
    def __init__(self) -> None:
        self._seen: object = None  # what the file looked like when it was last read

    def check(self, child: Child) -> None:
        """Tell the parent if the file is no longer the one that was installed, so that it sends the model again."""
        file, notice = child.place.state / MODEL_FILE, child.link.notice
        seen: list[object] = [notice and notice.issued]  # each start of a server has the file read anew
        for path in (file, *sorted(file.parent.glob(PERSONAL_FILE.format("*")))):
            with suppress(OSError):
                found = path.stat()
                seen += [found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns]
        if seen == self._seen:
            return
        self._seen, digest, final = seen, file_digest(file), child.link.holds
        if final and not final.withheld and (lost := _lost(child, digest)):
            log.warning("%s is missing or has changed, so this device asks for the final model again", lost)
            final = None
        child.link.model = digest
        child.hold(final)

    def install(self, child: Child, content: Content, personal: Callable[[], Content | None]) -> None:
        """`personal` makes the personal model's file, if any. The history is committed with the reply."""
        file, history = child.place.state / MODEL_FILE, _history(child)
        current, issued = file_digest(file), child.link.notice.issued if child.link.notice else 0.0
        digests, replaced = history.digests, history.replaced
        with writing(file):
            differs = not current or not has_content(file, content)
        if differs and current and (current, issued) == (replaced, history.issued):
            raise UnfitError("its previous model has been put back, and stays until the server is started again")
        # The personal model goes first, so that no crash leaves the new shared model in use in its place.
        noted = _with_personal(child, history.personal, digest := content_digest(content), personal)
        if differs:
            if _whole(child, current, digests):
                copy_atomically(file, file.with_name(PREVIOUS_FILE))
                digests, replaced = [*digests, current], current
            write_atomically(file, content)
        child.link.model = digest
        digests = [*(other for other in dict.fromkeys(digests) if other != digest), digest][-REMEMBERED:]
        kept = {personal_file(file.parent, one): one for one in (digest, file_digest(file.with_name(PREVIOUS_FILE)))}
        for stale in set(file.parent.glob(PERSONAL_FILE.format("*"))) - kept.keys():
            with writing(stale):
                stale.unlink()
        noted = {one: note for one, note in noted.items() if one in kept.values()}
        child.store.put(NodeKey.INSTALLED, pack(_History(digests, replaced, issued, noted)))
        log.info("the final model is in %s, with digest %s", file, digest)


def _with_personal(
    child: Child, noted: dict[str, _Personal], digest: str, make: Callable[[], Content | None]
) -> dict[str, _Personal]:
    """Write the personal model that belongs to the shared one with this `digest`, and return the updated notes.

    One that is there from the same run stays: after a rollback, the local values that it was made of are gone.
    """
    file = personal_file(child.place.state, digest)
    if noted.get(digest) == _Personal(child.run, file_digest(file)):
        return noted
    if (content := make()) is None:
        with writing(file):
            file.unlink(missing_ok=True)
        return {other: note for other, note in noted.items() if other != digest}
    write_atomically(file, content)
    log.info("this device predicts with %s", file)
    return noted | {digest: _Personal(child.run, content_digest(content))}


def _lost(child: Child, digest: str) -> Path | None:
    """Return the installed file that has changed or gone, if any. `digest` is that of the shared model's file."""
    state, history = child.place.state, _history(child)
    if not _whole(child, digest, history.digests[-1:]):
        return state / MODEL_FILE
    note, file = history.personal.get(digest), personal_file(state, digest)
    return file if note and note.digest != file_digest(file) else None


def _history(child: Child) -> _History:
    return unpack(child.store.get(NodeKey.INSTALLED) or pack(_History()), _History)


def _whole(child: Child, digest: str, known: list[str]) -> bool:
    """Whether the file is one of the `known` models. Release 0.1 recorded none, so its file only has to open."""
    if known:
        return digest in known
    try:
        load_saved(child.place.state)
    except InputError:
        return False
    return True
