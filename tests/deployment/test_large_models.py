"""Models so large that nodes keep them on disk. Here that begins at a far smaller size."""

import re
import sys
from contextlib import suppress
from pathlib import Path

import pytest

from tests.deployment.fleet import Deployment
from tests.large import SCALED_DOWN

CODE = """
import torch


class Padded(torch.nn.Module):
    def __init__(self, shape, outputs):
        super().__init__()
        self.norm, self.head = torch.nn.BatchNorm1d(64, momentum=1.0), torch.nn.Linear(64, outputs)
        self.padding = torch.nn.ParameterList(torch.ones({size} // 64) for _ in range(16))
        self.frozen = torch.nn.Parameter(torch.full((1 << 15,), float("server" in sys.argv)), requires_grad=False)

    def forward(self, x):
        return self.head(self.norm(x.flatten(1))) * self.frozen[0] + sum(part[-10:] for part in self.padding)
"""
SETTINGS = {"preset": "fedavg", "model.source": "padded:Padded", "client.steps": 2, "client.lr": 0.5}


def deployment(folder, size, settings, constants):
    folder.mkdir()
    (folder / "padded.py").write_text("import sys\n" + CODE.format(size=size))
    return Deployment(folder, 1, 2, SETTINGS | settings, constants=constants)


def start(fleet, *names):
    for name in names or fleet.names:
        fleet.start(name, extra=[fleet.config] if name in fleet.edges else [])  # which names the model's code


def test_a_run_on_disk_that_is_interrupted_ends_with_the_same_file_as_one_in_memory(tmp_path):
    settings = {"server.rounds": 4, "edge.rounds": 2}
    with deployment(tmp_path / "memory", 1 << 18, settings, {}) as plain:
        start(plain)
        plain.finish()
    with deployment(tmp_path / "disk", 1 << 18, settings, SCALED_DOWN) as fleet:
        start(fleet)
        fleet.until(fleet.rounds)
        fleet.kill(*fleet.names)
        start(fleet)
        fleet.finish()
    assert {fleet.model(name) for name in ["server", *fleet.devices]} == {plain.model()}


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_no_node_holds_its_model_three_times(tmp_path):
    def peaks(size):
        constants = {"LARGE_BYTES": 1 << 22, "BLOCK_BYTES": 1 << 20}
        with deployment(tmp_path / str(size), size, {"server.rounds": 2, "edge.rounds": 1}, constants) as fleet:
            start(fleet)
            found = {}

            def ended():
                for name, process in fleet.processes.items():
                    with suppress(OSError, TypeError):  # it has ended
                        status = Path(f"/proc/{process.pid}/status").read_text()
                        found[name] = 1024 * int(re.search(r"VmHWM:\s+(\d+)", status)[1])
                return not any(map(fleet.running, fleet.names))

            fleet.until(ended, 120)
            fleet.finish()
        return found

    size = 48 << 20  # the allocator gives this much back to the system at once
    idle, busy = peaks(1 << 10), peaks(size)
    copies = {name: (busy[name] - idle[name]) / size for name in idle}
    assert len(copies) == 4 and max(copies.values()) < 2.8, copies


@pytest.mark.parametrize("preset", ["fedavg", "default"])
def test_a_built_in_model_on_disk_trains_as_in_memory(tmp_path, preset):
    settings, files = {"preset": preset, "model.hidden": [160, 160], "server.rounds": 2}, set()
    for name, constants in {"memory": {}, "disk": SCALED_DOWN}.items():
        with Deployment(tmp_path / name, 1, 2, settings, constants=constants) as fleet:
            fleet.start()
            fleet.finish()
        files |= {fleet.model(), fleet.model("device-0")}
    assert len(files) == 1
