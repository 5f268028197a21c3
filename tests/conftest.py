import gc
import logging
import os
import subprocess
import sys

import pytest
from hypothesis import settings

from fedtier.cli.main import main
from fedtier.common.storage import content, spill
from tests.large import SCALED_DOWN
from tests.ward import train, ward, write

# As the services do. Once a test has used gRPC, its fork handlers can crash any child that is started with a
# preexec_fn, as Ray's are. gRPC reads this once, so it is set before anything imports gRPC.
os.environ["GRPC_ENABLE_FORK_SUPPORT"] = "0"
os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # for the tests that import ONNX Runtime themselves

settings.register_profile("fedtier", derandomize=True, deadline=None, database=None, max_examples=100)
settings.load_profile("fedtier")


def pytest_collection_finish():
    gc.freeze()  # or every full garbage collection walks all the libraries that the tests have imported


@pytest.fixture
def cli(monkeypatch, capsys, tmp_path):
    """Runs `fedtier ARGUMENTS` in this process, from `tmp_path`, which spares an import of PyTorch each time."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    ours, flowers = logging.getLogger("fedtier"), logging.getLogger("flwr")

    def run(*arguments):
        level = ours.level
        with monkeypatch.context() as patch, pytest.raises(SystemExit) as stop:
            patch.setattr(sys, "argv", ["fedtier", *map(str, arguments)])
            patch.setattr(ours, "handlers", [])
            patch.setattr(flowers, "filters", [])
            main()
        ours.setLevel(level)
        return subprocess.CompletedProcess(arguments, stop.value.code, *capsys.readouterr())

    return run


@pytest.fixture
def scaled_down(monkeypatch):
    for name, value in SCALED_DOWN.items():
        for module in (spill, content):
            monkeypatch.setattr(module, name, value)


@pytest.fixture
def spilling(scaled_down, tmp_path):
    """As in a deployed node. Gives the folder."""
    (folder := tmp_path / "spill").mkdir()
    with spill.spilling_to(folder):
        yield folder


@pytest.fixture
def metrics(cli):
    """Of `run`, trained on ward.csv as trial.toml says."""
    write("ward.csv", ward())
    return train(cli)
