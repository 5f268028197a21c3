"""Peak memory and time of each command on a CSV with 20 columns of 100 categories, as Markdown.

python -m benchmarks.categories [--megabytes 40] [COMMAND]...
"""

import argparse
import os
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

COLUMNS, VALUES, DEVICES = 20, 100, 10
ROW_BYTES = 4 * COLUMNS + 5
SHORT = "--set server.rounds=2"
COMMANDS = {
    "init": "init rows.csv --label state --device unit",
    "simulate": f"simulate rows.toml {SHORT} --out run",
    "predict": "predict run rows.csv",
    "evaluate": "evaluate run rows.csv",
    "split": "split rows.toml --share-rows --out parts",
    "compare": f"compare rows.toml {SHORT} --seeds 1 --out compared",
}


def write_table(file: Path, rows: int) -> None:
    """The class depends on the first two columns."""
    rng = np.random.default_rng(0)
    with file.open("w") as text:
        print(*(f"c{i}" for i in range(COLUMNS)), "unit", "state", sep=",", file=text)
        for start in range(0, rows, 10_000):
            for n, row in enumerate(rng.integers(VALUES, size=(min(10_000, rows - start), COLUMNS)).tolist()):
                cells = ",".join(f"v{value:02}" for value in row)
                text.write(f"{cells},u{n % DEVICES},{'ab'[row[0] + row[1] < VALUES]}\n")


def measured(command: str, folder: Path, printed: str) -> tuple[float, float]:
    """Megabytes at the peak, and seconds."""
    began, log = time.perf_counter(), folder / "log"
    with log.open("w") as errors, (folder / printed).open("w") as output:
        arguments = [sys.executable, "-m", "fedtier", *command.split()]
        process = subprocess.Popen(arguments, cwd=folder, stdout=output, stderr=errors)
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{command} failed: {log.read_text()}")
    return usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6, time.perf_counter() - began


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("commands", metavar="COMMAND", nargs="*", default=[*COMMANDS], help="in order (default: all)")
    parser.add_argument("--megabytes", type=float, default=40, help="the size of the CSV (default: 40)")
    arguments = parser.parse_args()
    print("| command | peak, MB | seconds |\n| --- | ---: | ---: |")
    with TemporaryDirectory() as scratch:
        write_table(Path(scratch, "rows.csv"), round(arguments.megabytes * 1e6 / ROW_BYTES))
        for name in arguments.commands:
            peak, seconds = measured(COMMANDS[name], Path(scratch), "rows.toml" if name == "init" else "printed")
            print(f"| `{name}` | {peak:.0f} | {seconds:.0f} |", flush=True)


if __name__ == "__main__":
    main()
