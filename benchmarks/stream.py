"""The processor time that `fedtier predict RUN -` takes for a line: python -m benchmarks.stream RUN FILE."""

import io
import sys
import time
from pathlib import Path
from unittest.mock import Mock, patch

from fedtier.common.model.saved import load_for_use
from fedtier.serving.prediction import STREAM, predict

ALONE = 2000  # lines that are sent one at a time


def main(run: Path, file: Path) -> None:
    saved, content = load_for_use(run), file.read_bytes()
    lines = content.splitlines(keepends=True)
    one_by_one = iter(lines[: ALONE + 1])
    sources = {
        "one at a time": (Mock(["read1"], read1=lambda _: next(one_by_one, b"")), min(ALONE, len(lines) - 1)),
        "all waiting": (io.BytesIO(content), len(lines) - 1),
    }
    for name, (source, count) in sources.items():
        with patch("sys.stdin", Mock(buffer=source)):
            start = time.process_time()
            predict(saved, STREAM, io.StringIO())
        print(f"{name}: {1000 * (time.process_time() - start) / count:.3f} ms a line")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
