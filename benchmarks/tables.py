"""The default method on tables, with and without compression, beside the references of `fedtier compare`, as Markdown.

python -m benchmarks.tables [CONFIG]... [--seeds 5]

With no CONFIG, it makes four tables with scikit-learn. Scores are balanced accuracy, or R² for regression, in percent.
"""

import argparse
import logging
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from sklearn.datasets import make_classification, make_friedman1

from benchmarks.presets import show
from fedtier.common.config.loading import load_settings
from fedtier.report.measures import BALANCED, R2, RMSE
from fedtier.server.plan import origin_of
from fedtier.simulation.compare.comparing import compare
from fedtier.simulation.compare.entries import OWN, REFERENCES

EXACT = {
    f"{tier}.{key}": value for tier in ("client", "edge", "server") for key, value in (("density", 1.0), ("bits", 32))
}
COLUMNS = {"default": "`default`", OWN: "uncompressed"} | {name: f"`{name}`" for name in REFERENCES}


def made_up(folder: Path) -> Iterator[Path]:
    """CONFIGs. Devices differ: each has a stretch of the first column, blurred by noise."""
    classes = {"n_features": 20, "n_informative": 8, "random_state": 0}
    tables = {
        "regression": (make_friedman1(5000, noise=1, random_state=0), 10, 0),
        "3-percent-positives": (make_classification(20_000, weights=[0.97], flip_y=0, **classes), 10, 0),
        "three-devices": (make_classification(3000, n_classes=3, **classes), 3, 0),
        "hundred-devices": (make_classification(20_000, n_classes=5, **classes), 100, 4),
    }
    for name, ((x, y), devices, edges) in tables.items():
        blurred = x[:, 0] + np.random.default_rng(0).normal(0, x[:, 0].std(), len(x))
        owners = blurred.argsort().argsort() * devices // len(x)
        header = ",".join([*(f"x{i}" for i in range(x.shape[1])), "device", "label"])
        np.savetxt(folder / f"{name}.csv", np.column_stack([x, owners, y]), "%.7g", ",", header=header, comments="")
        config = folder / f"{name}.toml"
        config.write_text(f'data.source = "{name}.csv"\ndata.device = "device"\ntopology.edges = {edges}\n')
        yield config


def scores(config: Path, seeds: int) -> list[str]:
    settings = load_settings(config, EXACT | {"preset": "default"})
    with TemporaryDirectory() as out:  # a folder left by other code would be resumed, not measured
        found, _ = compare(settings, origin_of(settings, config.parent), config.stem, [*COLUMNS], seeds, Path(out))
    measure = R2 if found.measure == RMSE else BALANCED
    return [measure.with_spread(found.scores(name, measure=measure)) for name in COLUMNS]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("configs", metavar="CONFIG", type=Path, nargs="*")
    parser.add_argument("--seeds", type=int, default=5, help="how many, counted from 0 (default: 5)")
    arguments = parser.parse_args()
    logging.getLogger("fedtier").setLevel(logging.ERROR)
    show(["table", *COLUMNS.values()])
    show(["---", *["---:"] * len(COLUMNS)])
    with TemporaryDirectory() as scratch:
        for config in arguments.configs or made_up(Path(scratch)):
            show([config.stem, *scores(config, arguments.seeds)])


if __name__ == "__main__":
    main()
