"""Time per round beside stock Flower's deployment, and the peak memory of a training device."""

import os
import socket
import subprocess
import tempfile
from contextlib import ExitStack
from pathlib import Path

import torch

from benchmarks.sites import sites
from fedtier.common.config.loading import load_settings
from fedtier.data.trial import load_trial
from tests.deployment.fleet import free_port, until
from tests.flower_runtime import environment, running

DEVICES = 4
WORK = {"steps": 20, "batch": 32, "lr": 0.05}
DIGITS = {"preset": "fedavg", "edge.rounds": 1} | {f"client.{key}": value for key, value in WORK.items()}
FASHION = {"data.source": "fashion-mnist", "model.hidden": [200, 200], "server.rounds": 10}
WARM, TIMED = 10, 100  # fedtier's rounds
STOCK_TIMED = 2  # after one to warm up


def ours(edges: int) -> tuple[float, float]:
    """Seconds a round by the clock, checkpoints included, and the largest peak among the devices."""
    with sites(DIGITS | {"server.rounds": WARM + TIMED}, edges=edges, devices=DEVICES) as fleet:
        fleet.start_staying()
        (first, began), (last, ended) = fleet.reach(WARM), fleet.reach(WARM + TIMED)
        fleet.finish("server")
        assert (verdicts := fleet.verdicts()) == {"kept": last * DEVICES}, verdicts
        return (ended - began) / (last - first), max(fleet.memory(name, "VmHWM") for name in fleet.devices)


def fashion_peak() -> float:
    """Under the default preset. A lone device has all the rows, which is the worst case."""
    with sites(FASHION, edges=0, devices=1) as fleet:
        fleet.start_staying()
        fleet.finish("server")
        return fleet.memory("device-0", "VmHWM")


def listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def stock() -> float:
    """Seconds a round. Flower is spared TLS, a database, installing dependencies and evaluation on the devices."""
    with tempfile.TemporaryDirectory() as temporary, ExitStack() as stack:
        folder, port = Path(temporary), free_port()
        address = f"127.0.0.1:{port}"
        trial = load_trial(load_settings(None, ["data.source=digits"]).with_topology(0, DEVICES))
        for name, rows in (trial.devices | {"test": trial.test}).items():
            torch.save((trial.spec.inputs(rows.x), rows.y), folder / f"{name}.pt")
        log = stack.enter_context((folder / "log").open("w"))

        def start(name: str, command: str) -> None:
            env = environment(folder / name) | {"OMP_NUM_THREADS": "1"}
            words = [*command.split(), "--insecure", "--host", "127.0.0.1"]
            stack.enter_context(running(words, env=env, cwd=folder, stdout=log, stderr=log))

        start("superlink", f"flower-superlink --port {port}")
        until(lambda: listening(port))
        for i in range(DEVICES):
            start(
                f"node-{i}",
                f"flower-supernode --superlink {address} --port {free_port()} --node-config partition-id={i}",
            )

        env, config = (
            environment(folder / "user"),
            WORK | {"folder": temporary, "devices": DEVICES, "rounds": 1 + STOCK_TIMED},
        )
        (folder / "user" / "config.toml").write_text(f'[superlink.here]\naddress = "{address}"\ninsecure = true\n')
        command = ["flwr", "run", Path(__file__).parent / "stock_app", "here", "--stream", "--run-config"]
        command.append(" ".join(f"{key}={value!r}" for key, value in config.items()))
        done = subprocess.run(
            command, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, timeout=300
        )
        if done.stdout.count(f"{DEVICES} results and 0 failures") != config["rounds"]:
            raise SystemExit(done.stdout + (folder / "log").read_text()[-3000:])
        ends = [float(moment) for moment in (folder / "ends.txt").read_text().split()]
        return (ends[-1] - ends[1]) / STOCK_TIMED


def main() -> None:
    print(f"load average before: {os.getloadavg()[0]:.1f}", flush=True)
    theirs = stock()
    print(f"stock Flower: {theirs * 1e3:,.0f} ms a round", flush=True)
    for edges, name in ((0, "flat"), (2, "with two edges")):
        seconds, peak = ours(edges)
        print(
            f"fedtier, {name}: {seconds * 1e3:.1f} ms a round, {theirs / seconds:.0f}× less; device peak {peak:.0f} MB",
            flush=True,
        )
    print(f"device peak on Fashion-MNIST: {fashion_peak():.0f} MB")


if __name__ == "__main__":
    main()
