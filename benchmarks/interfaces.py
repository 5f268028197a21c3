"""Every way in, timed as a whole command on a small and a large input, beside the plain alternative if there is one.

Small is speed_table.toml and a table of 1,000 rows; large is speed.toml and a table of --rows rows. The features run
on the digits and on Fashion-MNIST, or on tables of 2,000 and 200,000 rows. Each goes through the command, Python and a
deployment, beside the command under `fedavg` on the same rows. CPU seconds are those of all of fedtier's processes.
"""

import argparse
import functools
import json
import os
import shutil
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import median

from benchmarks.speed import Workload, write_table
from benchmarks.speed_process import FEDTIER, WORKLOADS, conditions, measure, module

Timer = Callable[[], float]
Row = tuple[str, Timer, str, Timer]  # ours and its alternative, each with its name
GROUPS = ("start", "simulate", "flower", "use", "deployed", "features")
DEPLOYED = {"preset": "fedavg", "server.rounds": 30, "topology.edges": 0, "topology.devices": 2}
SOURCES = {
    "digits": {"data.source": "digits"},
    "Fashion-MNIST": {"data.source": "fashion-mnist", "model.hidden": [200, 200]},
}
FEATURES = {
    "default": {},
    "own code": {"model.source": "own:network", "model.hidden": None, "data.task": "own:Smoothed"},
    "own optimiser and strategy": {
        "client.optimizer": "adamw",
        "client.schedule": "cosine",
        "client.proximal": 0.01,
        "server.strategy": "FedMedian",
        "preset": "fedavg",
    },
    "lazy dataset": {"data.source": "images.npz", "data.loader": "own:Shifted"},
    "table": {"data.source": "table.csv", "data.label": "label"},
    "no rows at the centre": {"data.public": 0, "data.test": 0},
    "personal models": {"client.personalise": True},
}
TABLE_ROWS = {"digits": 2_000, "Fashion-MNIST": 200_000}


def timer(folder: Path, *command: object, status: int = 0) -> Timer:
    def seconds() -> float:
        shutil.rmtree(folder / "called", ignore_errors=True)
        return measure(list(command), folder, status=status).seconds

    return seconds


def with_cpu(seconds: Timer) -> tuple[float, float]:
    before, found, after = os.times(), seconds(), os.times()
    return found, after.children_user - before.children_user + after.children_system - before.children_system


def script(folder: Path, *arguments: object) -> Timer:
    return timer(folder, *module("interfaces_scripts", *arguments))


def whole(workload: Workload, runner: str) -> Timer:
    return lambda: workload.run(runner).seconds


def start(folder: Path) -> Iterator[Row]:
    yield (
        "--help",
        timer(folder, FEDTIER, "--help"),
        "import typer",
        timer(folder, sys.executable, "-c", "import typer"),
    )
    wrong = timer(folder, FEDTIER, "simulate", "--set", "server.ronuds=3", status=2)
    yield "a settings error", wrong, "and pydantic", timer(folder, sys.executable, "-c", "import typer, pydantic.main")


def simulate(workloads: dict[str, Workload]) -> Iterator[Row]:
    for size, workload in workloads.items():
        yield f"simulate, {size}", whole(workload, "fedtier"), "bare loop", whole(workload, "loop")
        yield f"Python call, {size}", script(workload.folder, "call", "work.pt"), "bare loop", whole(workload, "loop")


def flower(workloads: dict[str, Workload]) -> Iterator[Row]:
    for size, workload in workloads.items():
        yield f"--engine flower, {size}", whole(workload, "fedtier-on-flower"), "Flower app", whole(workload, "Flower")


def use(workloads: dict[str, Workload], rows: int) -> Iterator[Row]:
    for size, workload in workloads.items():
        workload.run("fedtier")
        ours = timer(workload.folder, FEDTIER, "export", "run", "model.onnx")
        yield f"export, {size}", ours, "torch.onnx", script(workload.folder, "export", "work.pt")
    folder = workloads["small"].folder
    for count in (1000, rows):
        write_table(table := folder / f"{count}.csv", count, devices=10)
        ours = timer(folder, FEDTIER, "init", table, "--label", "label", "--device", "device")
        yield f"init, {count:,} rows", ours, "DuckDB SUMMARIZE", script(folder, "summarise", table)
        ours = timer(folder, FEDTIER, "predict", "run", table)
        yield f"predict, {count:,} rows", ours, "DuckDB and PyTorch", script(folder, "predict", "work.pt", table)


def deployed(folder: Path) -> Iterator[Row]:
    """A server and two devices over TLS on loopback. beside_flower.py compares it with Flower's own deployment."""
    from benchmarks.sites import sites

    def over_grpc(settings: dict) -> float:
        with sites(settings, edges=0, devices=2) as fleet:
            fleet.start()
            (first, began), (last, ended) = fleet.reach(2), fleet.reach(settings["server.rounds"])
            fleet.finish()
            return (ended - began) / (last - first)

    def in_process(settings: dict) -> float:
        shutil.rmtree(folder / "run", ignore_errors=True)
        given = [f"--set={key}={value}" for key, value in settings.items()]
        return measure([FEDTIER, "simulate", "--out", "run", *given], folder).per_round

    for size, own in SOURCES.items():
        both = DEPLOYED | own
        yield f"a deployed round, {size}", lambda s=both: over_grpc(s), "simulated", lambda s=both: in_process(s)


def features(folder: Path, names: list[str]) -> Iterator[Row]:
    """Ten rounds of 20 steps on two devices, from start to exit."""
    from benchmarks.sites import sites

    def over_grpc(settings: dict) -> float:
        with sites(settings, edges=0, devices=2) as fleet:
            shutil.copy(WORKLOADS / "own.py", fleet.folder)
            began = time.monotonic()
            fleet.start()
            fleet.finish(seconds=600)
            return time.monotonic() - began

    def written(name: str, settings: dict) -> str:
        (folder / name).write_text("".join(f"{key} = {json.dumps(value)}\n" for key, value in settings.items()))
        return name

    def plainly(settings: dict) -> Timer:
        return functools.cache(timer(folder, FEDTIER, "simulate", written("plain.toml", settings), "--out", "called"))

    shutil.copy(WORKLOADS / "own.py", folder)
    for size, source in SOURCES.items():
        write_table(folder / "table.csv", TABLE_ROWS[size], devices=10)
        measure([sys.executable, "own.py", source["data.source"]], folder)
        usual, bases = DEPLOYED | source | {"server.rounds": 10, "client.steps": 20}, {}
        for name in names:
            feature = FEATURES[name]
            rows = {"data.source": str(folder / feature["data.source"])} if "data.source" in feature else {}
            plain = usual | rows | {key: feature[key] for key in feature.keys() & {"data.label"}}
            if plain["data.source"] not in bases:
                bases[plain["data.source"]] = plainly(plain)
            base, chosen = bases[plain["data.source"]], usual | {"preset": "default"} | feature | rows
            settings = {key: value for key, value in chosen.items() if value is not None}
            config = written("feature.toml", settings)
            ways = {
                "command": timer(folder, FEDTIER, "simulate", config, "--out", "called"),
                "Python": script(folder, "configured", config),
                "deployed": functools.partial(over_grpc, settings),
            }
            yield from ((f"{name}, {way}, {size}", ours, "fedavg", base) for way, ours in ways.items())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", nargs="+", choices=GROUPS, default=GROUPS)
    parser.add_argument("--features", nargs="+", choices=FEATURES, default=list(FEATURES))
    parser.add_argument("--repeats", type=int, default=1)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="for both workloads")
    arguments = parser.parse_args()
    print(f"{conditions()}; median of {arguments.repeats}")
    print(f"{'':52}{'seconds':>8}{'CPU':>6}  {'beside':20}{'seconds':>8}{'CPU':>6}{'ratio':>7}")
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        names = {"small": "table", "large": "mlp"} if {"simulate", "flower", "use"} & {*arguments.only} else {}
        workloads = {size: Workload.prepared(name, folder / size, arguments.set) for size, name in names.items()}
        groups = (
            start(folder),
            simulate(workloads),
            flower(workloads),
            use(workloads, arguments.rows),
            deployed(folder),
            features(folder, arguments.features),
        )
        for group, rows in zip(GROUPS, groups, strict=True):
            for name, ours, other, theirs in rows if group in arguments.only else ():
                runs = [(*with_cpu(ours), *with_cpu(theirs)) for _ in range(arguments.repeats)]
                one, our_cpu, two, their_cpu = map(median, zip(*runs, strict=True))
                spent = f"{their_cpu:6.1f}" if their_cpu else " " * 6  # a baseline that rows share runs once
                print(f"{name:52}{one:8.3f}{our_cpu:6.1f}  {other:20}{two:8.3f}{spent}{one / two:7.2f}", flush=True)


if __name__ == "__main__":
    main()
