import socket
import subprocess
import time
from contextlib import ExitStack, suppress

import pytest
import safetensors.torch
import torch

import fedtier
from tests.flower_runtime import CHECKOUT, environment, free_port, running

# Flower starts a process for each message, so one round: a node is asked who it is, and then to train.
SETTINGS = {"preset": "fedavg", "server.rounds": 1, "edge.rounds": 1, "topology.edges": 1, "topology.devices": 2}


def wait_for(port, process):
    while True:
        assert process.poll() is None, "the SuperLink ended"
        with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
            return
        time.sleep(0.1)


@pytest.mark.slow
def test_the_app_on_supernodes_agrees_with_the_local_engine(tmp_path):
    port, out = free_port(), tmp_path / "run"
    link = f"127.0.0.1:{port}"
    with ExitStack() as stack:

        def start(name, program, port, *arguments):
            command = [program, "--insecure", "--host", "127.0.0.1", "--port", str(port), *arguments]
            log = stack.enter_context((tmp_path / f"{name}.log").open("w"))
            env = environment(tmp_path / name)
            return stack.enter_context(running(command, env=env, cwd=tmp_path, stdout=log, stderr=log))

        wait_for(port, start("link", "flower-superlink", port, "--disable-runtime-dependency-installation"))
        for i in range(2):
            start(
                f"node-{i}", "flower-supernode", free_port(), "--superlink", link, "--node-config", f"partition-id={i}"
            )

        env = environment(tmp_path / "user")
        (tmp_path / "user/config.toml").write_text(f'[superlink.fleet]\naddress = "{link}"\ninsecure = true\n')
        overrides = " ".join(f"{key}={value}" for key, value in SETTINGS.items())
        command = ["flwr", "run", ".", "fleet", "--stream", "--run-config", f"set='{overrides}' out='{out}'"]
        done = subprocess.run(command, env=env, cwd=CHECKOUT, capture_output=True, text=True, timeout=400)

    assert done.returncode == 0 and "saved in" in done.stdout, done.stdout + done.stderr
    local = fedtier.simulate(settings=SETTINGS, out=tmp_path / "local", progress=False)
    torch.testing.assert_close(safetensors.torch.load_file(out / "model.safetensors"), local.state_dict())
