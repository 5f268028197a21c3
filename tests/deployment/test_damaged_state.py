"""A node whose state.sqlite is damaged, deleted or restored from a backup in the middle of a run."""

import shutil

import pytest

from tests.deployment.fleet import Deployment


@pytest.mark.parametrize("name", ["edge-0", "device-0"])
def test_a_damaged_state_is_named_and_the_node_rejoins_without_it_or_with_an_older_one(tmp_path, name):
    state, backup = tmp_path / name, tmp_path / "backup"
    with Deployment(tmp_path, 1, 1, {"server.rounds": 1_000_000, "client.steps": 2}) as fleet:

        def train_and_kill():
            done = fleet.rounds()
            fleet.start(name)
            fleet.until(lambda: fleet.rounds() > done + 1)
            fleet.kill(name)

        fleet.start(*set(fleet.names) - {name})
        train_and_kill()
        shutil.copytree(state, backup)

        (state / "state.sqlite").write_bytes(b"")
        fleet.start(name)
        assert fleet.wait(name) == 2 and "state.sqlite is damaged" in fleet.log(name)
        (state / "state.sqlite").unlink()
        train_and_kill()

        shutil.rmtree(state)
        shutil.copytree(backup, state)
        train_and_kill()
        assert "Traceback" not in fleet.logs()
