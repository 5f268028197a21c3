"""Writes stored-0.1.0.tar.xz: small RUNs, a FLEET and nodes' states, as the first release (commit 291f9a5) left them.

    git worktree add ../released 291f9a5
    PYTHONPATH=$PWD/../released python tests/released/write.py

The archive stands for what users have on their disks, so do not write it again to make a test pass. Its keys are
throwaway ones, and its rows are made up.
"""

import csv
import os
import random
import shutil
import socket
import subprocess
import sys
import tarfile
import time
from contextlib import ExitStack
from pathlib import Path

ARCHIVE = Path(__file__).resolve().with_name("stored-0.1.0.tar.xz")
STAGE = Path("/tmp/fedtier-stored")  # a RUN notes where its model's code was, so this path says nothing of a machine
KILLED_AFTER, PLANNED = 8, 30  # rounds
WARNING = """The private keys in this archive are THROWAWAY keys for fedtier's tests. They are published with its source
and protect nothing. Never use this FLEET or these nodes in a deployment.
"""
CONFIG = f"""preset = "default"
data.source = "rows.csv"
data.label = "state"
data.device = "bed"
data.site = "wing"
data.public = 120
server.rounds = {PLANNED}
"""
NETS = '''"""A model with each kind of tensor: trained, frozen, BatchNorm's statistics, and a constant buffer."""

import torch
from torch import nn


class Net(nn.Module):
    def __init__(self, shape, outputs):
        super().__init__()
        self.frozen = nn.Linear(shape[0], 12).requires_grad_(False)
        self.register_buffer("position", torch.sin(torch.arange(12.0)))
        self.hidden, self.norm, self.head = nn.Linear(12, 12), nn.BatchNorm1d(12), nn.Linear(12, outputs)

    def forward(self, x):
        return self.head(self.norm(self.hidden(self.frozen(x) + self.position)).relu())


def net(shape, outputs):
    return Net(shape, outputs)
'''


# The release's command, with certificates that begin 20 years ago, so that no test depends on its machine's clock.
MAIN = (
    "import datetime, fedtier.cli.main, fedtier.link.authority as authority;"
    "authority.BACKDATED = datetime.timedelta(days=7300); fedtier.cli.main.main()"
)


def write_table(file, count, *, labelled):
    """Wings 1 and 2 have beds 1 to 4, so each edge has the name of a device."""
    rng, rows = random.Random(count), []
    for _ in range(count):
        bed, diet = rng.randint(1, 4), rng.choice(["normal", "low salt", "liquid"])
        pulse, temperature = rng.gauss(78, 14), rng.gauss(37, 0.7)
        strain = (pulse - 78) / 14 + (temperature - 37) / 0.7 + (diet == "liquid") + rng.gauss(0, 0.2)
        row = {"wing": (bed + 1) // 2, "bed": bed, "diet": diet, "pulse": round(pulse)}
        row["temperature"] = "" if rng.random() < 0.03 else round(temperature, 1)
        rows.append(row | {"state": "stable" if strain < 0 else "watch" if strain < 1.3 else "urgent"})
    with Path(file).open("w") as text:
        table = csv.DictWriter(text, list(rows[0])[: None if labelled else -1], extrasaction="ignore")
        table.writeheader()
        table.writerows(rows)


def start(command):
    return subprocess.Popen([sys.executable, "-B", "-c", MAIN, *command.split()], stdout=subprocess.PIPE)


def run(command):
    process = start(command)
    printed = process.communicate()[0]
    assert process.returncode == 0, command
    return printed


def run_together(commands, out, *, kill):
    """To the end or, with `kill`, until the RUN `out` is under way."""
    history = Path(out, "history.jsonl")
    with ExitStack() as stack:
        processes = [stack.enter_context(start(command)) for command in commands]
        for process in processes:
            stack.callback(process.kill)
        while kill and not (history.exists() and history.read_bytes().count(b"\n") >= KILLED_AFTER):
            assert all(process.poll() is None for process in processes)
            time.sleep(0.001)
        if kill:
            time.sleep(0.015)  # into the next round
        else:
            assert not any(process.wait() for process in processes)
    assert Path(out, "summary.json").exists() != kill


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return f"127.0.0.1:{probe.getsockname()[1]}"


def deployment(folder, rounds):
    """The commands of a server, an edge and two devices, with their RUN and states in `folder`."""
    shutil.copytree("enrolled", folder)
    server, edge = free_address(), free_address()
    return [
        f"server server.toml --set server.rounds={rounds} --fleet throwaway-fleet --out {folder}/run --listen {server}",
        f"edge --state {folder}/edge-0 --listen {edge} --server {server}",
        *(f"client --state {folder}/device-{n} --edge {edge} --data device-{n}.csv" for n in range(2)),
    ]


def note_weights(name, out, command):
    """Keep the model that the interrupted RUN `out` had reached. `command` finishes a copy of it, given `rounds`."""
    shutil.copytree(out, "copy")
    rounds = Path(out, "history.jsonl").read_bytes().count(b"\n")
    run(f"{command} --set server.rounds={rounds} --out copy")
    assert Path("copy/history.jsonl").read_bytes() == Path(out, "history.jsonl").read_bytes(), "killed in mid-commit"
    shutil.move("copy/model.safetensors", f"expected/{name}-reached.safetensors")
    shutil.rmtree("copy")


def note_first_round(name, config):
    """Keep the model after one round, which is where a run would be if it had started again."""
    run(f"simulate {config} --set server.rounds=1 --out copy")
    shutil.move("copy/model.safetensors", f"expected/{name}-first.safetensors")
    shutil.rmtree("copy")


def write_simulations():
    Path("table.toml").write_text(CONFIG + "model.hidden = [8]\n")
    Path("own.toml").write_text(CONFIG + 'model.source = "nets:net"\n')
    Path("nets.py").write_text(NETS)
    run("simulate table.toml --set server.rounds=5 --out finished")
    Path("expected/finished.csv").write_bytes(run("predict finished new.csv --probabilities"))
    for name in ("table", "own"):
        run_together([f"simulate {name}.toml --out interrupted-{name}"], f"interrupted-{name}", kill=True)
        note_weights(name, f"interrupted-{name}", f"simulate {name}.toml")
        note_first_round(name, f"{name}.toml")


def write_deployments():
    for count, name in enumerate(("public", "test", "device-0", "device-1"), 150):
        write_table(f"{name}.csv", count, labelled=True)
    Path("server.toml").write_text(
        'preset = "default"\ndata.label = "state"\ndata.drop = ["wing", "bed"]\ndata.public = "public.csv"\n'
        'data.test = "test.csv"\ntopology.edges = 1\ntopology.devices = 2\nmodel.hidden = [8]\n'
    )
    run("enrol throwaway-fleet edge-0 --role edge --out enrolled --days 36500")
    run("enrol throwaway-fleet device-0 device-1 revoked --role client --out enrolled --days 36500")
    run("revoke throwaway-fleet revoked")
    run_together(deployment("delivered", 5), "delivered/run", kill=False)
    Path("expected/device.csv").write_bytes(run("predict delivered/device-0 new.csv --probabilities"))
    run_together(deployment("interrupted-fleet", PLANNED), "interrupted-fleet/run", kill=True)
    # A server with no round left writes its model at once, but then waits for its children.
    waits = "--set server.deadline=1 --set edge.deadline=1"
    server = f"server server.toml {waits} --fleet throwaway-fleet --listen {free_address()}"
    note_weights("fleet", "interrupted-fleet/run", server)
    run_together(deployment("first", 1), "first/run", kill=False)
    shutil.move("first/run/model.safetensors", "expected/fleet-first.safetensors")
    for folder in ("first", "enrolled"):
        shutil.rmtree(folder)


def anonymous(member):
    member.uid, member.gid, member.uname, member.gname = 0, 0, "", ""
    return member


def main():
    commit = subprocess.check_output(["git", "-C", os.environ["PYTHONPATH"], "rev-parse", "HEAD"], text=True)
    assert commit.startswith("291f9a5"), "PYTHONPATH must be a checkout of the release"
    STAGE.mkdir()
    try:
        os.chdir(STAGE)
        Path("expected").mkdir()
        Path("THROWAWAY-KEYS.txt").write_text(WARNING)
        write_table("rows.csv", 700, labelled=True)
        write_table("new.csv", 20, labelled=False)
        write_simulations()
        write_deployments()
        with tarfile.open(ARCHIVE, "w:xz") as archive:
            for path in sorted(Path().iterdir()):
                archive.add(path, filter=anonymous)
    finally:
        shutil.rmtree(STAGE)


if __name__ == "__main__":
    main()
