"""Accuracy and traffic of every preset on the fashion workload, as a Markdown table on standard output."""

import argparse
import json
import sys
import tempfile
from pathlib import Path
from statistics import mean, stdev

import fedtier
from fedtier.common.presets import PRESETS

WORKLOAD = Path(__file__).parent / "workloads" / "fashion.toml"
LINKS = ["device_up", "device_down", "edge_up", "edge_down"]
TARGET = 0.8  # accuracy


def rounds_to_target(result: fedtier.Result) -> str:
    history = map(json.loads, (result.out / "history.jsonl").read_text().splitlines())
    return next((str(line["round"]) for line in history if line["metrics"]["accuracy"] >= TARGET), "never")


def row(preset: str, results: list[fedtier.Result]) -> list[str]:
    """Means over the seeds, except the rounds, which are listed: a run may never get there."""
    percent = [100 * result.metrics["accuracy"] for result in results]
    spread = f" ± {stdev(percent):.1f}" if len(percent) > 1 else ""
    megabytes = [mean(result.summary["bytes"][link] for result in results) / 1e6 for link in LINKS]
    return [
        f"`{preset}`",
        f"{mean(percent):.1f}{spread}",
        ", ".join(map(rounds_to_target, results)),
        *(f"{size:,.0f}" for size in megabytes),
    ]


def show(cells: list[str]) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0], help="the seeds to run (default: 0)")
    seeds = parser.parse_args().seeds
    header = ["preset", "accuracy, %", f"rounds to {TARGET:.0%}", *(f"{link.replace('_', ' ')}, MB" for link in LINKS)]
    show(header)
    show(["---"] + ["---:"] * (len(header) - 1))
    # Fresh folders: a RUN left by other code would be resumed, not measured.
    with tempfile.TemporaryDirectory() as runs:
        for preset in PRESETS:
            results = [
                fedtier.simulate(
                    config=WORKLOAD,
                    settings={"preset": preset, "seed": seed},
                    out=Path(runs, f"{preset}-{seed}"),
                    progress=sys.stderr.isatty(),
                )
                for seed in seeds
            ]
            show(row(preset, results))


if __name__ == "__main__":
    main()
