"""Peak memory and time of each command on a CSV with 20 columns of 100 categories, as Markdown.

python -m benchmarks.categories [--megabytes 40] [COMMAND]...
"""

import argparse
import os
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

COLUMNS, VALUES, DEVICES = 20, 100, 10
ROW_BYTES = 4 * COLUMNS + 5
FEDTIER = (sys.executable, "-m", "fedtier")
SHORT = "--set server.rounds=2"
SERVER = (
    f"server rows.toml {SHORT} --insecure --listen {{address}} --live off --out served --set topology.devices=1 "
    "--set topology.edges=0 --set data.public=public.csv --set data.test=test.csv"
)
COMMANDS = {
    "init": "init rows.csv --label state --device unit",
    "simulate": f"simulate rows.toml {SHORT} --out run",
    "predict": "predict run rows.csv",
    "evaluate": "evaluate run rows.csv",
    "split": "split rows.toml --share-rows --out parts",
    "compare": f"compare rows.toml {SHORT} --seeds 1 --out compared",
    "client": "client --insecure --state device --data rows.csv --edge {address}",  # one device with all the rows
}


def write_table(file: Path, rows: int, seed: int = 0) -> None:
    """The class depends on the first two columns."""
    rng = np.random.default_rng(seed)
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
        process = subprocess.Popen([*FEDTIER, *command.split()], cwd=folder, stdout=output, stderr=errors)
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{command} failed: {log.read_text()}")
    return usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6, time.perf_counter() - began


@contextmanager
def server(folder: Path) -> Iterator[str]:
    """Its address."""
    write_table(folder / "public.csv", 5000, 1)
    write_table(folder / "test.csv", 5000, 2)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    command = SERVER.format(address=address).split()
    with subprocess.Popen([*FEDTIER, *command], cwd=folder, stdout=subprocess.DEVNULL) as process:
        try:
            yield address
        finally:
            process.kill()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("commands", metavar="COMMAND", nargs="*", default=[*COMMANDS], help="in order (default: all)")
    parser.add_argument("--megabytes", type=float, default=40, help="the size of the CSV (default: 40)")
    arguments = parser.parse_args()
    print("| command | peak, MB | seconds |\n| --- | ---: | ---: |")
    with TemporaryDirectory() as scratch:
        write_table(Path(scratch, "rows.csv"), round(arguments.megabytes * 1e6 / ROW_BYTES))
        for name in arguments.commands:
            with server(Path(scratch)) if name == "client" else nullcontext() as address:
                command, printed = COMMANDS[name].format(address=address), "rows.toml" if name == "init" else "printed"
                peak, seconds = measured(command, Path(scratch), printed)
            print(f"| `{name}` | {peak:.0f} | {seconds:.0f} |", flush=True)


if __name__ == "__main__":
    main()
