"""Forecasts from `fedtier init` and default settings, beside models of the same windows, as Markdown.

python -m benchmarks.forecasts [--ett FOLDER] [--nab FOLDER] [--wearable FILE] [--only NAME]... [--set KEY=VALUE]...

With no path it makes three fleets' logs. The folders are `ETT-small` of ETDataset and `data` of NAB. Figures are the
RMSE on the test windows. `own` is each device's own model, and the ratio is to the better of ridge and boosting.
"""

import argparse
import logging
from collections.abc import Iterator, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.linear_model import RidgeCV

from benchmarks.presets import show
from fedtier.common.config.loading import load_settings
from fedtier.common.model.metrics import evaluate
from fedtier.common.task.examples import joined
from fedtier.common.task.parts import in_memory
from fedtier.common.training.baselines import trained_alone
from fedtier.onboarding.config_text import toml
from fedtier.onboarding.init import first_config
from fedtier.server.folder import RunFolder
from fedtier.server.results import Summary
from fedtier.simulation.run import Simulation, load, run_locally

Case = tuple[str, dict[str, object]]  # a name, and what `init` is told
SOON = {"window": "2h", "horizon": "30min"}
NAB = {
    "servers": ("realAWSCloudwatch/ec2_cpu*", SOON),
    "traffic": ("realTraffic/speed*", SOON),
    "taxis": ("realKnownCause/nyc_taxi.csv", {"horizon": "2h"}),
    "machine-heat": ("realKnownCause/machine_temp*", SOON),
    # No default was chosen on the logs below, so they check the defaults.
    "tweets": ("realTweets", SOON),
    "occupancy": ("realTraffic/occupancy*", SOON),
    "travel-times": ("realTraffic/TravelTime*", SOON),
    "databases": ("realAWSCloudwatch/rds_cpu*", SOON),
    "adverts": ("realAdExchange/*cpm*", {"horizon": "3h"}),
    "office": ("realKnownCause/ambient*", {"horizon": "6h"}),
    "clicks": ("realAdExchange/*cpc*", {"horizon": "3h"}),
    "requests": ("realAWSCloudwatch/elb*", SOON),
    "latency": ("realKnownCause/ec2_request*", SOON),
}


def _drifting(rng: np.random.Generator, shape: tuple[int, int], memory: float) -> np.ndarray:
    """(rows, devices) of an AR(1) process with a variance of 1."""
    values = rng.normal(size=shape)
    for row in range(1, len(values)):
        values[row] = memory * values[row - 1] + np.sqrt(1 - memory**2) * values[row]
    return values


def _write(path: Path, time: np.ndarray, columns: dict[str, np.ndarray], rng: np.random.Generator) -> str:
    """Newest first, and without one row in fifty."""
    rows, devices = next(iter(columns.values())).shape
    lines = [
        ",".join([f"d{device}", str(time[row]), *(f"{values[row, device]:.4f}" for values in columns.values())])
        for row in reversed(range(rows))
        for device in range(devices)
        if rng.random() > 0.02
    ]
    path.write_text("\n".join([",".join(["device", "time", *columns]), *lines, ""]))
    return str(path)


def made_up(folder: Path) -> Iterator[Case]:
    rng, told = np.random.default_rng(0), {"label": "y", "device": "device"}
    shape, hours = (1500, 12), np.arange(1500)[:, None]
    time = np.datetime64("2024-01-01T00:00:00") + hours[:, 0].astype("timedelta64[h]")
    weather = _drifting(rng, (1500, 1), 0.97) + 0.5 * _drifting(rng, shape, 0.9)
    warmth = 4 * np.sin(hours * np.pi / 12) + 3 * np.roll(weather, 4, 0) + rng.normal(10, 3, 12)
    columns = {"pressure": 1000 + 8 * weather, "wind": _drifting(rng, shape, 0.7), "y": rng.normal(warmth, 0.5)}
    source = _write(folder / "stations.csv", time, columns, rng)
    yield "stations", told | {"source": source, "window": "24h", "horizon": "3h"}

    is_open = (hours % 24 > 7) & (hours % 24 < 18) & (hours // 24 % 7 < 5)
    use = rng.uniform(5, 20, 12) * (1 + is_open + 0.15 * (warmth - 12).clip(0) + 0.2 * _drifting(rng, shape, 0.8))
    source = _write(folder / "meters.csv", time, {"warmth": warmth, "y": rng.normal(use, 1)}, rng)
    yield "meters", told | {"source": source, "window": 48, "horizon": 1}

    shape, seconds = (400, 40), np.arange(400)[:, None] / 2
    swing = np.sin(seconds * rng.uniform(0.5, 0.9, 40) + rng.uniform(0, 7, 40)) * (2 + _drifting(rng, shape, 0.98))
    source = _write(folder / "machines.csv", seconds[:, 0], {"y": rng.normal(swing, 0.3)}, rng)
    yield "machines", told | {"source": source, "horizon": "2s"}


def real(ett: str | None, nab: str | None) -> Iterator[Case]:
    for window, horizon in (("24h", "1h"), ("48h", "6h"), ("96h", "24h")) if ett else ():
        yield f"transformers-{horizon}", {"source": ett, "label": "OT", "window": window, "horizon": horizon}
    for name, (files, times) in NAB.items() if nab else ():
        yield name, {"source": f"{nab}/{files}", "label": "value", **times}


def run(told: dict[str, object], overrides: Sequence[str]) -> tuple[Simulation, Summary]:
    with TemporaryDirectory() as scratch:
        config, given = Path(scratch, "config.toml"), [f"data.{key}={toml(value)}" for key, value in told.items()]
        config.write_text(first_config(load_settings(None, [*given, *overrides])))
        simulation = load(load_settings(config), config.parent)
        with RunFolder(Path(scratch, "run"), simulation.plan) as folder:
            return simulation, run_locally(simulation, folder, lambda *_: None)


def pooled(simulation: Simulation) -> list[float]:
    """Ridge and boosting, each the better on the test rows of learning the label or its change."""
    trial, spec = simulation.trial, simulation.plan.model.spec
    assert spec.schema.past
    train, test = in_memory(joined([*trial.pools.parts, *trial.devices.values()])), in_memory(trial.test)
    x, tested = (rows.x.flatten(1).double().numpy() for rows in (train, test))
    units = spec.schema.features[-1].scale / spec.scale
    last, known = (units * rows.x[:, -1, spec.schema.past.start].numpy() for rows in (train, test))

    def rmse(model: RidgeCV | HistGradientBoostingRegressor, change: bool) -> float:
        predicted = model.fit(x, train.y.numpy() - change * last).predict(tested) + change * known
        return spec.scale * float(np.sqrt(np.mean((predicted - test.y.numpy()) ** 2)))

    models = RidgeCV(np.logspace(-2, 4, 7)), HistGradientBoostingRegressor(random_state=0)
    return [min(rmse(model, change) for change in (False, True)) for model in models]


def own(simulation: Simulation) -> tuple[float, int]:
    """Over the test windows of the devices that have some to train on too, and how many those are."""
    trial, plan, squares, rows = simulation.trial, simulation.plan, 0.0, 0
    for name, site in trial.sites.items():
        weights = trained_alone(plan.model, joined([trial.devices[one] for one in site.devices]), plan.settings, name)
        squares += len(site.test) * evaluate(plan.model, weights, trial.test.take(site.test))["rmse"] ** 2
        rows += len(site.test)
    return float(np.sqrt(squares / rows)) if rows else np.nan, rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name in ("ett", "nab", "wearable"):
        parser.add_argument(f"--{name}", metavar="PATH")
    parser.add_argument("--only", action="append", metavar="NAME")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    arguments = parser.parse_args()
    logging.getLogger("fedtier").setLevel(logging.ERROR)
    show(["logs", "fedtier", "persistence", "own", "ridge", "boosting", "ratio"])
    show(["---", *["---:"] * 6])
    with TemporaryDirectory() as scratch:
        paths = arguments.ett or arguments.nab or arguments.wearable
        for name, told in real(arguments.ett, arguments.nab) if paths else made_up(Path(scratch)):
            if not arguments.only or name in arguments.only:
                simulation, summary = run(told, arguments.set)
                ours, others, (alone, rows) = summary["metrics"]["rmse"], pooled(simulation), own(simulation)
                part = " (some devices)" * (rows < len(simulation.trial.test))
                figures = [f"{rmse:.4g}" for rmse in (ours, summary["persistence"]["rmse"], alone, *others)]
                show([name, *figures[:2], figures[2] + part, *figures[3:], f"{ours / min(others):.3f}"])
    for window in (0, "10s") if arguments.wearable else ():
        columns = {"label": "activity", "device": "trial", "site": "room"}
        metrics = run(columns | {"source": arguments.wearable, "window": window}, arguments.set)[1]["metrics"]
        print(f"wearable, data.window = {toml(window)}: balanced accuracy {metrics['balanced_accuracy']:.1%}")


if __name__ == "__main__":
    main()
