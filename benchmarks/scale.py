"""What `default` costs beside `fedavg`, and what a device costs among 10,000 beside one among 100, on fashion.toml.

Both fleets have the same model, preset and steps, and every device has one full batch of rows. An asked device is one
request in one edge round. Its time is that of the last rounds, when most devices have state, and includes its part
of the edges', the server's and the checkpoint's. Put TMPDIR on a disk: in memory, the checkpoint would come free.
"""

import argparse
import json
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path
from statistics import median

from benchmarks.speed_process import FEDTIER, WORKLOADS, conditions, measure, module, sets

CONFIG = WORKLOADS / "fashion.toml"
LAST = 2  # rounds of the large fleet that are timed


def presets(folder: Path, repeats: int, overrides: list[str]) -> None:
    results = {"fedavg": [], "default": []}
    for _ in range(repeats):
        for preset, runs in results.items():
            shutil.rmtree(folder / "run", ignore_errors=True)
            command = [FEDTIER, "simulate", CONFIG, "--out", "run", *sets([f"preset={preset}", *overrides])]
            runs.append(measure(command, folder))
    print(f"\nmedian of {repeats:<6}{'s a round':>10}{'whole, s':>10}{'peak MB':>9}{'accuracy':>10}")
    figures = {
        preset: [
            median(getattr(run, what) for run in runs) for what in ("per_round", "seconds", "megabytes", "accuracy")
        ]
        for preset, runs in results.items()
    }
    for preset, (each, whole, memory, accuracy) in figures.items():
        print(f"{preset:16}{each:10.3f}{whole:10.2f}{memory:9.0f}{accuracy:9.1f}%")
    each, whole, memory, _ = (ours / plain for plain, ours in zip(*figures.values(), strict=True))
    print(f"{'ratio':16}{each:10.2f}{whole:10.2f}{memory:9.2f}", flush=True)


def fleet(folder: Path, overrides: list[str], timed: int) -> float:
    """Prints a line, and returns the seconds for an asked device."""
    out, sizes = folder / "run", [0]
    shutil.rmtree(out, ignore_errors=True)

    def look() -> None:
        with suppress(OSError):  # a file is being replaced
            sizes.append(sum(file.stat().st_size for file in out.iterdir()))

    run = measure(module("scale_fleet", CONFIG, out, *overrides), folder, also=look)
    look()
    history = [json.loads(line)["verdicts"] for line in (out / "history.jsonl").read_text().splitlines()]
    asked = [[verdict["node"] for verdict in verdicts if verdict.get("edge")] for verdicts in history]
    devices = json.loads((out / "run.json").read_text())["settings"]["topology.devices"]
    each = (run.ends[-1] - run.ends[-1 - timed]) / sum(map(len, asked[-timed:]))
    before, after = (len(set().union(*part)) / devices for part in (asked[:-timed], asked))
    print(
        f"{devices:8,}{len(history):8}{len(asked[-1]):15,}{f'{before:.0%} to {after:.0%}':>14}{1e3 * each:13.2f}"
        f"{run.seconds:10.1f}{run.megabytes:9.0f}{max(sizes) / 1e6:14.0f}{run.accuracy:9.1f}%",
        flush=True,
    )
    return each


def fleets(folder: Path, devices: int, rounds: int, overrides: list[str]) -> None:
    """The small fleet runs before and after the large, in case the machine's speed drifts."""
    small = [*overrides, "preset=default", f"server.rounds={2 * rounds}"]
    topology = [f"topology.devices={devices}", f"topology.edges={max(1, devices // 200)}", "topology.fraction=0.1"]
    print(
        f"\n{'devices':>8}{'rounds':>8}{'asked a round':>15}{'with state':>14}{'ms an asked':>13}"
        f"{'whole, s':>10}{'peak MB':>9}{'peak disk MB':>14}{'accuracy':>10}"
    )
    first = fleet(folder, small, rounds)
    large = fleet(folder, [*small, *topology, f"server.rounds={rounds}"], min(LAST, rounds - 1))
    print(f"time for an asked device: {2 * large / (first + fleet(folder, small, rounds)):.2f}× the small fleet's")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", choices=("presets", "fleets"))
    parser.add_argument("--repeats", type=int, default=1, help="of the presets")
    parser.add_argument("--devices", type=int, default=10_000, help="of the large fleet: 200 an edge, a tenth asked")
    parser.add_argument("--rounds", type=int, default=6, help="of the large fleet, each of two edge rounds; 2 or more")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="such as server.rounds=10")
    arguments = parser.parse_args()
    print(conditions(), flush=True)
    with tempfile.TemporaryDirectory() as folder:
        if arguments.only != "fleets":
            presets(Path(folder), arguments.repeats, arguments.set)
        if arguments.only != "presets":
            fleets(Path(folder), arguments.devices, arguments.rounds, arguments.set)


if __name__ == "__main__":
    main()
