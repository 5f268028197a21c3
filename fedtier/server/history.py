"""The server's side of history.jsonl: adding a round's line, and checking the file against the checkpoint."""

import logging
import os
import re
import zlib
from pathlib import Path

from fedtier.common.storage.files import writing

log = logging.getLogger(__name__)
_ROUND = re.compile(rb'\{"round": ?(\d{1,18}),')


class HistoryWriter:
    def __init__(self, file: Path, rounds: int) -> None:
        """Reads the file and changes nothing. `rounds` is the number that the checkpoint has committed."""
        self.file = file
        self.length, self.checksum = 0, 0  # bytes and CRC-32 of the whole lines of committed rounds
        self.uncommitted = 0  # lines; a crash can leave one, since a line is written before its round is committed
        if not file.exists():
            return
        length = checksum = 0
        with file.open("rb") as lines:
            for line in lines:
                length, checksum = length + len(line), zlib.crc32(line, checksum)
                if (number := _ROUND.match(line)) and int(number[1]) > rounds:
                    self.uncommitted += 1
                elif line.endswith(b"\n"):
                    self.length, self.checksum = length, checksum

    def resume(self, length: int, checksum: int | None) -> None:
        """Drop a last line that is torn or uncommitted. The arguments are what the checkpoint expects to remain."""
        if length != self.length or checksum not in (None, self.checksum):
            log.warning(
                "%s is damaged: it is not as it was written. The model does not depend on it, and its whole lines "
                "are kept",
                self.file,
            )
        if self.file.exists() and self.file.stat().st_size > self.length:
            os.truncate(self.file, self.length)

    def append(self, line: bytes) -> None:
        with writing(self.file), self.file.open("ab") as file:
            file.write(line)
            file.flush()
            os.fsync(file.fileno())
        self.length, self.checksum = self.length + len(line), zlib.crc32(line, self.checksum)
