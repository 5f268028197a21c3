"""Anomalies from `init` and default settings, beside PCA and Isolation Forest on the pooled rows, as Markdown.

python -m benchmarks.anomalies [NAME | PATH]... [--seeds 1] [--window W] [--set KEY=VALUE]...

A NAME is one of the made-up logs, which are the default, or `cancer` or `digits`. A PATH is a folder of NAB, such as
NAB/data/realTraffic, one of ADBench's .npz tables, or any DATA for `init` whose column `label` marks the faults. The
rivals get the model's own inputs, without the clock.
"""

import argparse
import logging
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from sklearn.decomposition import PCA
from sklearn.ensemble import IsolationForest
from sklearn.metrics import roc_auc_score

import fedtier
from benchmarks.anomalies_logs import MADE_UP, nab, write_logs, write_sample, write_tables
from fedtier.common.config.loading import load_settings
from fedtier.common.task.anomaly import FAULT
from fedtier.common.task.examples import Rows, joined
from fedtier.common.task.parts import in_memory
from fedtier.data.trial import Trial, load_trial
from fedtier.onboarding.init import first_config

COLUMNS = [
    "log",
    "ROC AUC",
    "PCA, error",
    "PCA, distance",
    "Isolation Forest",
    "faults in training",
    "false alarms",
    "detected",
]


def rivals(trial: Trial, seed: int) -> list[float]:
    """PCA's error with 90% of the variance kept, its Mahalanobis distance, and Isolation Forest."""
    features = trial.spec.schema.features
    measured = np.flatnonzero(
        np.repeat([f.kind in ("number", "category") for f in features], [f.width for f in features])
    )

    def table(rows: Rows) -> np.ndarray:
        return trial.spec.inputs(in_memory(rows).x)[..., measured].flatten(1).double().numpy()

    train, test = table(joined([*trial.pools.parts, *trial.devices.values()])), table(trial.test)
    pca = PCA().fit(train)
    squares, kept = pca.transform(test) ** 2, np.searchsorted(pca.explained_variance_ratio_.cumsum(), 0.9) + 1
    scores = [
        squares[:, kept:].sum(1),
        (squares / (pca.explained_variance_ + 1e-6)).sum(1),
        -IsolationForest(random_state=seed).fit(train).score_samples(test),
    ]
    return [roc_auc_score(trial.test.y == FAULT, each) for each in scores]


def measured(name: str, seed: int, window: int, overrides: list[str], folder: Path) -> list[float]:
    source = folder / "logs"
    if name in MADE_UP:
        write_logs(MADE_UP[name][0](seed), source)
        window = window or MADE_UP[name][1]
    elif name in ("cancer", "digits"):
        write_tables(folder)
        source = folder / f"{name}.csv"
    elif name.endswith(".npz"):
        write_sample(Path(name), source := folder / "table.csv")
    elif (Path(name).resolve().parents[1] / "labels/combined_windows.json").exists():
        write_logs(nab(Path(name).resolve()), source, minutes=5)
    else:
        source = Path(name)
    given = [f"data.source={source}", "data.task=anomaly", f"seed={seed}", *[f"data.window={window}"] * bool(window)]
    (config := folder / "logs.toml").write_text(first_config(load_settings(None, [*given, *overrides])))
    metrics = fedtier.simulate(config=config, out=folder / "run", progress=False).summary["metrics"]
    trial = load_trial(load_settings(config))
    faults = float((joined(list(trial.devices.values())).y == FAULT).double().mean())
    if "roc_auc" not in metrics:  # a small table's test rows may hold no fault
        return [np.nan] * (len(COLUMNS) - 1)
    return [metrics["roc_auc"], *rivals(trial, seed), faults, metrics["false_alarms"], metrics["detected"]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("logs", nargs="*", default=list(MADE_UP))
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--window", type=int, default=0)
    parser.add_argument("--set", action="append", default=[])
    options = parser.parse_args()
    logging.disable(logging.WARNING)
    print("|", " | ".join(COLUMNS), "|\n|" + " --- |" * len(COLUMNS))
    for name in options.logs:
        found = []
        for seed in range(options.seeds):
            with TemporaryDirectory() as folder:
                found.append(measured(name, seed, options.window, options.set, Path(folder)))
        means = np.mean(found, 0)
        cells = [Path(name).name, *(f"{area:.3f}" for area in means[:4]), *(f"{share:.1%}" for share in means[4:])]
        print("|", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
