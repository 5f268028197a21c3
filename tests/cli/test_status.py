import json
import time

import msgspec
import pytest

from fedtier.common.storage.status import FILE, FORMAT, Node, Status


@pytest.mark.parametrize(("state", "code"), [("training", 0), ("paused", 1)])
def test_the_exit_status_says_whether_the_run_is_stalled(cli, tmp_path, state, code):
    now = time.time()
    nodes = [Node("pi", "client", True, now, problem="\x9b")]
    (tmp_path / FILE).write_bytes(msgspec.json.encode(Status(FORMAT, now, state, "", 4, 9, now, 1, None, nodes)))
    plain, as_json = cli("status", "."), cli("status", ".", "--json")
    assert plain.returncode == as_json.returncode == code
    assert "4 of 9" in plain.stdout
    assert "\x9b" not in plain.stdout + as_json.stdout
    printed = json.loads(as_json.stdout)
    assert (printed["state"], bool(printed["stalled"]), printed["nodes"][0]["last_contact"]) == (state, code, now)


def test_a_finished_simulation_is_finished(cli):
    cli("simulate", "--set", "server.rounds=1", "--out", "run")
    done = cli("status", "run")
    assert (done.returncode, done.stdout.splitlines()[:2]) == (0, ["state    finished", "rounds   1 of 1 done"])


def test_a_folder_that_is_no_run_is_refused(cli):
    done = cli("status", "absent")
    assert (done.returncode, "absent is no RUN" in done.stderr) == (2, True)
