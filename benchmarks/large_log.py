"""A deployed device's peak memory on a long log beside that on a short one, its state's size, and its time to read.

Run it from the checkout as `python -m benchmarks.large_log`, on Linux. The server has no rows, so the device describes
its log, makes its snapshot, trains, scores its holdout and installs the model. It exits with status 1 if a long log
takes 150 MB more than the short one.
"""

import argparse
import re
import sys
import tempfile
import time
from pathlib import Path

import duckdb

from tests.deployment.fleet import Deployment

SHORT, MOST_MORE = 10_000, 150  # rows; megabytes
ROUNDS = 5
TASKS = {
    "single rows": {"data.label": "state"},
    "windows": {"data.label": "s0", "data.time": "time", "data.window": "1h", "data.horizon": "10min"},
}


def write_log(file: Path, rows: int, order: str) -> None:
    """A row a minute: a time, eight waves with noise, and a class."""
    sensors = (f"round({10 * n} + 5 * sin(i / {50 + 7 * n}) + hash(i, {n}) % 1000 / 1e3, 3) AS s{n}" for n in range(8))
    state = "CASE WHEN s0 + s1 > 14 THEN 'high' WHEN s0 + s1 < 8 THEN 'low' ELSE 'fine' END AS state"
    by = {"oldest": "i", "newest": "-i", "shuffled": "hash(i)"}[order]
    duckdb.sql(
        f"SELECT timestamp '2005-01-01' + to_minutes(i) AS time, {', '.join(sensors)}, {state} "
        f"FROM range({rows}) AS numbers(i) ORDER BY {by}"
    ).write_csv(str(file))


def measured(folder: Path, file: Path, settings: dict) -> tuple[float, ...]:
    """Peak and state in megabytes; seconds to describe and read, and for a round."""
    folder.mkdir()
    settings = settings | {"server.rounds": ROUNDS}
    with Deployment(folder, 0, 1, settings, forked=False) as fleet:
        fleet.start("server")
        state = folder / "device-0"
        fleet.launch(
            "device-0", ["client", "--state", state, "--edge", fleet.address["server"], "--data", file, "--stay"]
        )
        moments = []
        for reached in (
            lambda: "joining run" in fleet.log("device-0"),
            lambda: re.search(r"read \d+ rows", fleet.log("device-0")),
            lambda: fleet.rounds() >= 1,
            lambda: fleet.rounds() >= ROUNDS,
        ):
            fleet.until(lambda reached=reached: time.sleep(0.05) or reached() or not fleet.running("server"), 900)
            moments.append(time.monotonic())
        fleet.finish("server", seconds=900)
        assert fleet.model("device-0") == fleet.model() and fleet.summary()["device_metrics"], fleet.logs()
        status = Path(f"/proc/{fleet.processes['device-0'].pid}/status").read_text()
        peak = int(status.partition("VmHWM:")[2].split()[0]) * 1024
        size = sum(path.stat().st_size for path in state.iterdir())
    return peak / 1e6, size / 1e6, moments[1] - moments[0], (moments[3] - moments[2]) / (ROUNDS - 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=10_000_000)
    parser.add_argument("--first", choices=["oldest", "newest", "shuffled"], default="oldest", help="the log's order")
    parser.add_argument("--tasks", nargs="+", choices=list(TASKS), default=list(TASKS))
    options = parser.parse_args()
    print("| task | rows | log | state | peak memory | describing and reading | a round |\n" + "| --- " * 7 + "|")
    more = []
    with tempfile.TemporaryDirectory() as scratch:
        files = {rows: Path(scratch, f"{rows}.csv") for rows in (SHORT, options.rows)}
        for rows, file in files.items():
            write_log(file, rows, options.first)
        for task in options.tasks:
            peaks = []
            for rows, file in files.items():
                peak, state, reading, each = measured(Path(scratch, f"{task} {rows}"), file, TASKS[task])
                sizes = f"{file.stat().st_size / 1e6:,.1f} MB | {state:,.1f} MB | {peak:.0f} MB"
                print(f"| {task} | {rows:,} | {sizes} | {reading:.1f} s | {each:.2f} s |", flush=True)
                peaks.append(peak)
            more.append(peaks[1] - peaks[0])
    print(f"\nThe long log took {' and '.join(f'{extra:.0f} MB' for extra in more)} more.")
    sys.exit(int(max(more) >= MOST_MORE))


if __name__ == "__main__":
    main()
