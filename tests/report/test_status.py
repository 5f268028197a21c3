import os

import msgspec
import pytest

from fedtier.common.errors import InputError
from fedtier.report.files import marked_in_use
from fedtier.report.status import describe, examine

NOW, DAY = 2e9, 86400


def node(name, **more):
    return {"name": name, "role": "client", "connected": True, "last_contact": NOW - 3} | more


@pytest.fixture
def health(tmp_path):
    def of(**changes):
        status = {"format": 1, "written": NOW, "state": "training", "reason": "", "round": 4, "rounds": 9}
        status |= {"since": NOW - 1, "round_seconds": 2, "expires": None, "nodes": []}
        (tmp_path / "status.json").write_bytes(msgspec.json.encode(status | changes))
        return examine(tmp_path, NOW)

    return of


@pytest.mark.parametrize(
    ("changes", "stalled"),
    [
        ({"written": NOW - 15}, False),
        ({"written": NOW - 16}, True),
        ({"state": "paused"}, True),
        ({"state": "stopped"}, True),
        ({"state": "stopped", "round": 9, "written": 0}, True),
        ({"state": "finished", "round": 9, "written": 0}, False),
        ({"state": "finishing", "round": 9, "written": 0}, True),
        ({"state": "waiting", "since": 0}, False),
        ({"since": NOW - 600}, False),
        ({"since": NOW - 601}, True),
        ({"since": NOW - 1000, "round_seconds": 100}, False),
        ({"since": NOW - 1001, "round_seconds": 100}, True),
    ],
    ids=str,
)
def test_when_a_run_is_stalled(health, changes, stalled):
    assert bool(health(**changes).stalled) == stalled


def test_certificates_within_30_days_of_their_end_are_named(health):
    nodes = [node("old", expires=NOW - 3 * DAY), node("fine", expires=NOW + 31 * DAY), node("plain")]
    nodes.append(node("fine", parent="left", connected=False, last_contact=0, expires=0))
    server, old = health(expires=NOW + 29 * DAY, nodes=nodes).warnings
    assert "the server expires in 29 days" in server
    assert "old expired 3 days ago" in old


def test_two_live_holders_are_named_and_a_move_is_not(health):
    nodes = [node("copied", doubled=NOW - 5), node("mended", doubled=NOW - DAY)]
    nodes += [node("split", parent="a"), node("split", parent="b")]
    nodes += [node("moved", parent="a", connected=False), node("moved", parent="b")]
    copied, split = health(nodes=nodes).warnings
    assert copied.startswith("copied has two live holders")
    assert split.startswith("split has two live holders, under a and b")


def test_an_edge_and_a_device_of_one_name_are_two_nodes(health):
    nodes = [node("1", role="edge", expires=NOW + DAY), node("1", parent="1", last_contact=NOW, expires=NOW + 99 * DAY)]
    (warning,) = health(nodes=nodes).warnings
    assert "1 --role edge" in warning


def test_text_from_nodes_stays_text(health):
    text = describe(health(reason="a\x9bb", nodes=[node("pi", parent="e\r", problem="\x1b[2J\nstate é")]), NOW)
    assert r"training: a\x9bb" in text
    assert " ".join(text.splitlines()[-1].split()) == r"pi device e\r yes 3 s ago unknown \x1b[2J\nstate é"


def test_each_devices_model_is_shown_beside_the_runs(health):
    nodes = [node("a", model="1f"), node("b", model="2e"), node("c", model=""), node("edge", role="edge")]
    lines = describe(health(model="1f", nodes=nodes), NOW).splitlines()
    assert "model    1f" in lines
    assert [line.partition("ago")[2].strip() for line in lines[-4:]] == ["", "1f (this run)", "2e", "none"]


@pytest.mark.parametrize(("changes", "message"), [({"format": 2, "nodes": 0}, "format 2"), ({"nodes": 0}, "damaged")])
def test_a_status_that_cannot_be_read_is_refused(health, changes, message):
    with pytest.raises(InputError, match=message):
        health(**changes)


def test_a_simulation_is_judged_by_its_history_and_its_lock(tmp_path):
    (tmp_path / "run.json").write_text("{}")
    (tmp_path / "details.json").write_text('{"settings": {"server.rounds": 3}}')
    (tmp_path / "history.jsonl").write_text('{"round": 1, "seconds": 1}\n{"round": 2, "seconds": 2}\n{"rou')
    os.utime(tmp_path / "history.jsonl", (NOW, NOW))
    (tmp_path / "summary.json").write_text('{"rounds": 2}')
    with marked_in_use(tmp_path):
        extended = examine(tmp_path, NOW + 5)
        assert (extended.state, extended.round, extended.rounds, extended.stalled) == ("training", 2, 3, None)
        assert "round 3" in examine(tmp_path, NOW + 601).stalled
    killed = examine(tmp_path, NOW + 5)
    assert (killed.state, "resumes" in killed.stalled) == ("stopped", True)
    (tmp_path / "summary.json").write_text('{"rounds": 3}')
    finished = examine(tmp_path, NOW + DAY)
    assert (finished.state, finished.rounds, finished.stalled) == ("finished", 3, None)


@pytest.mark.parametrize("second", ['{"round": 2, "sec\n', ""], ids=["torn", "lost"])
def test_a_damaged_line_of_the_history_is_named_and_the_rounds_are_still_known(tmp_path, second):
    (tmp_path / "run.json").write_text("{}")
    (tmp_path / "history.jsonl").write_text('{"round": 1, "seconds": 1}\n' + second + '{"round": 3, "seconds": 1}\n')
    health = examine(tmp_path, NOW)
    assert (health.round, ["history.jsonl is damaged" in warning for warning in health.warnings]) == (3, [True])
