"""How many times less than `fedavg` each preset sends on the fashion workload, and at what accuracy."""

import argparse
import sys
import tempfile
from pathlib import Path
from statistics import mean, stdev

import fedtier
from benchmarks.presets import WORKLOAD, show
from fedtier.common.config.loading import load_settings

EXACT = {
    f"{tier}.{key}": value for tier in ("client", "edge", "server") for key, value in [("density", 1.0), ("bits", 32)]
}
ROWS = {
    "fedavg": {"preset": "fedavg"},
    "default": {"preset": "default"},
    "lean": {"preset": "lean"},
    "uncompressed": {"preset": "default", **EXACT},
}
TRAFFIC = {
    "device uplink": ["device_up"],
    "devices, both ways": ["device_up", "device_down"],
    "edges, both ways": ["edge_up", "edge_down"],
}


def sent(results: list[fedtier.Result], links: list[str]) -> float:
    return mean(sum(result.summary["bytes"][link] for link in links) for result in results)


def row(name: str, results: list[fedtier.Result], baseline: list[fedtier.Result] | None) -> list[str]:
    percent = [100 * result.metrics["accuracy"] for result in results]
    cells = [f"`{name}`", f"{mean(percent):.1f}" + (f" ± {stdev(percent):.1f}" if len(percent) > 1 else "")]
    for links in TRAFFIC.values():
        size = sent(results, links)
        cells.append(f"{size / 1e6:,.2f} MB" + (f", {sent(baseline, links) / size:,.1f}×" if baseline and size else ""))
    verdicts = [result.summary["verdicts"] for result in results]
    abstained, asked = mean(v.get("abstained", 0) for v in verdicts), mean(sum(v.values()) for v in verdicts)
    return [*cells, f"{abstained:,.1f} of {asked:,.0f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2], help="default: 0 1 2")
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS), help="the ratios need fedavg")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="as for `fedtier simulate`")
    parser.add_argument("--config", type=Path, default=WORKLOAD, help="another workload")
    parser.add_argument("--keep", type=Path, help="a folder for the RUNs; those that it holds are not run again")
    arguments = parser.parse_args()
    values = load_settings(arguments.config, arguments.set).flattened()
    given = {key: values[key] for key in (assignment.partition("=")[0].strip() for assignment in arguments.set)}

    show(["preset", "accuracy, %", *TRAFFIC, "abstained"])
    show(["---"] + ["---:"] * (len(TRAFFIC) + 2))
    done = {}
    with tempfile.TemporaryDirectory() as fresh:
        for name in filter(arguments.rows.__contains__, ROWS):
            done[name] = [
                fedtier.simulate(
                    config=arguments.config,
                    settings=given | ROWS[name] | {"seed": seed},
                    out=Path(arguments.keep or fresh, f"{name}-{seed}"),
                    progress=sys.stderr.isatty(),
                )
                for seed in arguments.seeds
            ]
            show(row(name, done[name], done.get("fedavg")))


if __name__ == "__main__":
    main()
