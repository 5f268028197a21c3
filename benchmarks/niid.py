"""NIID-Bench's table for Fashion-MNIST, reproduced with `fedavg` and with `default` beside it, as Markdown."""

import argparse
import json
from pathlib import Path

import fedtier

WORKLOAD = Path(__file__).parent / "workloads" / "niid.toml"
PARTITIONS = {  # the settings, and the accuracy that Flower's baseline reports for FedAvg
    "iid": ({}, 89.2),
    "dirichlet": ({"data.dirichlet": 0.5}, 88.1),
    "two-classes": ({"data.labels": 2}, 78.1),
    "one-class": ({"data.labels": 1}, 28.4),
}
PUBLIC = {"fedavg": 0, "default": 1000}
# Named as a user's own, the same model keeps the initial weights that PyTorch's layers draw.
STARTS = {"he": "cnn", "pytorch": "fedtier.common.model.architectures:cnn"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--partitions", nargs="+", choices=PARTITIONS, default=list(PARTITIONS))
    parser.add_argument("--presets", nargs="+", choices=PUBLIC, default=list(PUBLIC))
    parser.add_argument("--rounds", type=int, default=50, help="default: 50; more rounds extend the runs kept")
    parser.add_argument("--start", choices=STARTS, default="he", help="the initial weights (default: he)")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--keep", type=Path, default=Path("runs/niid"), help="a folder for the RUNs, which resume")
    arguments = parser.parse_args()
    print("| partition | preset | published | rounds | best round, % | last round, % | public rows alone, % |")
    print("| --- | --- | ---: | ---: | ---: | ---: | ---: |")
    for partition in arguments.partitions:
        skew, published = PARTITIONS[partition]
        for preset in arguments.presets:
            settings = {"preset": preset, "data.public": PUBLIC[preset], "seed": arguments.seed, **skew}
            settings["model.source"] = STARTS[arguments.start]
            out = arguments.keep / arguments.start / f"{partition}-{preset}-{arguments.seed}"
            result = fedtier.simulate(
                config=WORKLOAD, settings=settings | {"server.rounds": arguments.rounds}, out=out, progress=False
            )
            lines = (out / "history.jsonl").read_text().splitlines()
            scores = [100 * json.loads(line)["metrics"]["accuracy"] for line in lines]
            metrics = result.summary.get("public_only")
            alone = f"{100 * metrics['accuracy']:.1f}" if metrics else ""
            print(
                f"| {partition} | `{preset}` | {published} | {len(scores)} | {max(scores):.1f} | {scores[-1]:.1f} "
                f"| {alone} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
