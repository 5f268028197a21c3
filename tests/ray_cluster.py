"""A Ray cluster of two nodes on loopback. As a script, it writes its address to a file and stays until it is ended."""

import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

from tests.flower_runtime import CHECKOUT, environment, running


@contextmanager
def two_nodes(folder):
    """Yields the environment of a command that is to use them. Each has a core, and a GPU that exists only by name."""
    env, file = environment(folder / "home"), folder / "address"
    command = [sys.executable, "-m", "tests.ray_cluster", file]
    with running(command, env=env, cwd=CHECKOUT, stdout=subprocess.DEVNULL) as process:
        while not file.exists() or not file.read_text():
            assert process.poll() is None, "the cluster ended"
            time.sleep(0.1)
        yield env | {"RAY_ADDRESS": file.read_text()}


if __name__ == "__main__":
    from ray.cluster_utils import Cluster

    from fedtier.simulation.flower.offline import offline_ray

    with offline_ray():  # which `ray start` would lack
        cluster = Cluster()
        for _ in range(2):
            cluster.add_node(
                num_cpus=1, num_gpus=1, node_ip_address="127.0.0.1", include_dashboard=False, object_store_memory=10**8
            )
    Path(sys.argv[1]).write_text(cluster.address)
    signal.pause()
