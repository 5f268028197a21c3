import subprocess
import sys

import pytest
import safetensors.torch
import torch

from fedtier.simulation.flower.engine import actor_resources
from tests.ray_cluster import two_nodes

# Notes where it trains. The actors' search path does not have its folder, nor that of the module it imports.
MODEL = """
import pathlib, sys
from torch import nn
from cluster_parts.sizes import INPUTS

class Net(nn.Linear):
    def forward(self, x):
        if "default_worker" in sys.argv[0]:
            import ray
            assert str(pathlib.Path(__file__).parent) not in sys.path
            place = ray.get_runtime_context().get_node_id()
            pathlib.Path(__file__).with_name(f"{place}.node").write_text(str(len(ray.get_gpu_ids())))
        return super().forward(x.flatten(1))

def make(shape, outputs):
    return Net(INPUTS, outputs)
"""
CONFIG = "model.source = 'cluster_net:make'\nserver.rounds = 3\ntopology = { edges = 2, devices = 6 }"


@pytest.mark.slow
def test_both_nodes_of_a_cluster_train_the_users_model_as_the_local_engine_does(tmp_path, cli):
    """With preset `default`, so that the devices have state, which must follow them from node to node."""
    own = tmp_path / "own"
    (own / "cluster_parts").mkdir(parents=True)
    for name, text in {"cluster_net.py": MODEL, "cluster_parts/sizes.py": "INPUTS = 64", "c.toml": CONFIG}.items():
        (own / name).write_text(text)
    command = [sys.executable, "-m", "fedtier", "simulate", own / "c.toml", "--out", "flower", "--engine", "flower"]
    with two_nodes(tmp_path) as env:
        done = subprocess.run(command, env=env, cwd=tmp_path, capture_output=True, text=True, timeout=200)
    assert done.returncode == 0, done.stderr
    assert [file.read_text() for file in own.glob("*.node")] == ["1", "1"]
    assert cli("simulate", own / "c.toml", "--out", "local").returncode == 0
    flower, local = (safetensors.torch.load_file(tmp_path / run / "model.safetensors") for run in ("flower", "local"))
    torch.testing.assert_close(flower, local)


@pytest.mark.parametrize(
    ("machines", "share"),
    [
        ([{"CPU": 8}, {}], 0),
        ([{"CPU": 64, "GPU": 1}], 0.25),
        ([{"CPU": 64, "GPU": 1}, {"CPU": 6, "GPU": 2}, {"CPU": 1}], 0.5),
        ([{"CPU": 1, "GPU": 2}], 1),
        ([{"GPU": 1}, {"CPU": 4}], 0),  # a head that runs no work
    ],
)
def test_actors_share_the_gpus_so_that_none_is_idle_or_crowded(machines, share):
    assert actor_resources(machines) == {"num_cpus": 1, "num_gpus": share}
