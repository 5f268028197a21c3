"""The default method on tables, beside what the same model learns without federation, as Markdown.

python benchmarks/tables.py [CONFIG]... [--seeds 5]

With no CONFIG, it makes four tables with scikit-learn. Scores are balanced accuracy, or R² for regression, in percent.
A reference trains the run's model, from its initial weights and with its class weights and decay, and never looks at
the test rows: Adam, with a rate that falls to zero.
"""

import argparse
import logging
import math
from collections.abc import Iterator
from pathlib import Path
from statistics import mean, stdev
from tempfile import TemporaryDirectory

import numpy as np
import torch
from sklearn.datasets import make_classification, make_friedman1

import fedtier
from fedtier.common.config import load_settings
from fedtier.common.examples import Examples, joined
from fedtier.common.metrics import Metrics, evaluate
from fedtier.common.model import Model
from fedtier.common.sampling import batches_by_steps
from fedtier.common.seeds import generator
from fedtier.common.threads import one_thread_per_operation
from fedtier.common.update import Weights
from fedtier.server.plan import Plan
from fedtier.simulation.run import load

EXACT = {
    f"{tier}.{key}": value for tier in ("client", "edge", "server") for key, value in (("density", 1.0), ("bits", 32))
}
BATCH, RATE, EPOCHS = 128, 0.003, 60
STEPS = (300, 20_000)  # at least, and at most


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


def fitted(model: Model, rows: Examples, decay: float, seed: int) -> Weights:
    """Minimises what the fleet does: the weighted loss, plus half the decay times the squared parameters."""
    layout, importance = model.layout, model.task.row_weights(rows.y)
    tensors = {name: tensor.clone() for name, tensor in layout.tensors(model.initial).items()}
    parameters = [tensors[slot.names[0]].requires_grad_() for slot in layout.parameters]
    steps = int(np.clip(EPOCHS * math.ceil(len(rows) / BATCH), *STEPS))
    optimiser = torch.optim.Adam(parameters, RATE, weight_decay=decay, fused=True)
    rate = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, steps)
    for batch in batches_by_steps(len(rows), BATCH, steps, generator(seed, "reference")):
        some = rows.take(batch)
        outputs = model.forward(tensors, model.task.inputs(some.x), training=True)
        optimiser.zero_grad()
        (model.losses(outputs, some.y) * importance[batch]).mean().backward()
        optimiser.step()
        rate.step()
    return layout.weights(tensors)


def percent(metrics: Metrics) -> float:
    return 100 * metrics["balanced_accuracy" if "balanced_accuracy" in metrics else "r2"]


def reference(plan: Plan, rows: Examples) -> float:
    with one_thread_per_operation():
        weights = fitted(plan.model, rows, plan.settings.client.decay or 0.0, plan.settings.seed)
        return percent(evaluate(plan.model, weights, plan.test))


def scores(config: Path, seed: int) -> dict[str, float]:
    settings, found = {"preset": "default", "seed": seed}, {}
    for name, changes in (("`default`", {}), ("uncompressed", EXACT)):
        with TemporaryDirectory() as out:  # a RUN left by other code would be resumed, not measured
            found[name] = percent(
                fedtier.simulate(config=config, settings=settings | changes, out=out, progress=False).metrics
            )
    simulation = load(load_settings(config, settings), config.parent)
    plan, devices = simulation.plan, list(simulation.trial.devices.values())
    public = joined(list(vars(plan.pools).values()))
    alone = [reference(plan, rows) for rows in devices]
    return found | {
        "pooled": reference(plan, joined([public, *devices])),
        "public rows alone": reference(plan, public),
        "a device alone, mean": mean(alone),
        "a device alone, best": max(alone),
    }


def show(*cells: str) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("configs", metavar="CONFIG", type=Path, nargs="*")
    parser.add_argument("--seeds", type=int, default=5, help="how many, counted from 0 (default: 5)")
    arguments = parser.parse_args()
    logging.getLogger("fedtier").setLevel(logging.ERROR)
    with TemporaryDirectory() as scratch:
        for number, config in enumerate(arguments.configs or made_up(Path(scratch))):
            runs = [scores(config, seed) for seed in range(arguments.seeds)]
            if not number:
                show("table", *runs[0])
                show("---", *["---:"] * len(runs[0]))
            columns = [[run[name] for run in runs] for name in runs[0]]
            show(config.stem, *(f"{mean(c):.1f}" + (f" ± {stdev(c):.1f}" if len(c) > 1 else "") for c in columns))


if __name__ == "__main__":
    main()
