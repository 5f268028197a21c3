"""The mean predicted probability of a rare class, beside its true share, on made-up tables. Prints Markdown."""

import logging
import tempfile
from pathlib import Path

import numpy as np
from sklearn.datasets import make_classification

import fedtier
from benchmarks.panel_tasks import table
from benchmarks.presets import show
from fedtier.serving.postprocessing import probabilities
from fedtier.serving.rows import table_of

ROWS, SEEDS = 20_000, range(200, 210)  # rows to train on, and as many new ones


def excess(seed: int) -> float:
    """By how much the mean probability on new rows is above the class's share of the rows, relative to that share."""
    x, y = make_classification(2 * ROWS, 20, n_informative=8, weights=[0.964], random_state=seed)
    with tempfile.TemporaryDirectory() as folder:
        arguments = table(Path(folder), x[:ROWS], y[:ROWS], 10, 0, seed=seed, server_baseline=False)
        fedtier.simulate(**arguments, out=Path(folder, "run"), progress=False)
        model = fedtier.load(Path(folder, "run"))
    new = table_of([{f"x{i}": value for i, value in enumerate(row)} for row in x[ROWS:].tolist()], model.spec)
    return float(probabilities(model.outputs_for(new), model.spec)[:, 1].mean() / y.mean() - 1)


def main() -> None:
    logging.disable(logging.WARNING)
    found = 100 * np.array([excess(seed) for seed in SEEDS])
    show(["mean error, %", "standard deviation", "lowest", "highest"])
    show(["---:"] * 4)
    show([f"{value:.1f}" for value in (found.mean(), found.std(ddof=1), found.min(), found.max())])


if __name__ == "__main__":
    main()
