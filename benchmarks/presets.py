"""The first round in which each entry of a comparison reaches an accuracy, seed by seed, as a Markdown table.

fedtier compare benchmarks/workloads/fashion.toml --out DIR
python -m benchmarks.presets DIR
"""

import argparse
import json
from pathlib import Path

WORKLOAD = Path(__file__).parent / "workloads" / "fashion.toml"


def rounds_to(target: float, run: Path) -> str:
    history = map(json.loads, (run / "history.jsonl").read_text().splitlines())
    return next((str(line["round"]) for line in history if line["metrics"]["accuracy"] >= target), "never")


def show(cells: list[str]) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", metavar="DIR", type=Path)
    parser.add_argument("--target", type=float, default=0.8, help="the accuracy (default: 0.8)")
    arguments, found = parser.parse_args(), {}
    for summary in json.loads((arguments.folder / "comparison.json").read_text()):
        if summary["rounds"]:
            run = arguments.folder / summary["name"] / f"seed-{summary['seed']}"
            found.setdefault(summary["name"], []).append(rounds_to(arguments.target, run))
    show(["entry", f"rounds to {arguments.target:.0%}"])
    show(["---", "---:"])
    for name, rounds in found.items():
        show([f"`{name}`", ", ".join(rounds)])


if __name__ == "__main__":
    main()
