import json
import re
import socket
import subprocess
import sys
import urllib.request
from datetime import datetime
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.deployment.fleet import Deployment, free_port

JSON = ["--log-format", "json"]


def scrape(port):
    """Values by (name, label values in the order of their names)."""
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"http://127.0.0.1:{port}/metrics") as page:
        families = list(text_string_to_metric_families(page.read().decode()))
    samples = [sample for family in families for sample in family.samples]
    return {(s.name.removeprefix("fedtier_"), *(s.labels[k] for k in sorted(s.labels))): s.value for s in samples}


def objects(text):
    lines = [json.loads(line) for line in text.splitlines()]
    assert all(datetime.fromisoformat(line["time"]).tzinfo and line["level"] and line["message"] for line in lines)
    return lines


def test_every_tier_tells_what_the_history_does_in_metrics_and_json(tmp_path):
    settings = {"server.rounds": 10**6, "client.steps": 1, "edge.rounds": 1, "edge.quorum": 1, "edge.deadline": 2}
    with Deployment(tmp_path, 1, 2, settings) as fleet:
        ports = {name: free_port() for name in fleet.names}
        for name, port in ports.items():
            fleet.start(name, extra=[*JSON, "--metrics", port])
        fleet.until(lambda: fleet.rounds() >= 2)
        with socket.create_connection(fleet.address["server"].split(":")) as stranger:
            stranger.sendall(b"not TLS\n" * 9)  # of which gRPC tells past Python's logging
            stranger.recv(99)
        fleet.kill("device-1")  # the run stands still
        fleet.until(lambda: scrape(ports["edge-0"])["paused",] and scrape(ports["server"])["state", "paused"])
        server, edge, device = (scrape(ports[name]) for name in fleet.names[:3])
        logs = {name: objects(fleet.log(name)) for name in fleet.names[:3]}
        history = [json.loads(line) for line in (fleet.out / "history.jsonl").read_text().splitlines()]
        with pytest.raises(ConnectionRefusedError):  # a port alone is not on every address
            socket.create_connection(("127.0.0.2", ports["server"]))
        fleet.kill("server")
        fleet.until(lambda: scrape(ports["edge-0"])["parent_connected",] == 0)

    done, verdicts = len(history), [verdict for line in history for verdict in line["verdicts"]]
    kept = sum(v["verdict"] == "kept" and v["node"] != "edge-0" for v in verdicts)
    sent = sum(v["bytes_up"] for v in verdicts if v["node"] == "device-0")
    assert server["round",] == edge["round",] == server["round_seconds_count",] == done <= device["round",]
    assert server["quality", "accuracy"] == history[-1]["metrics"]["accuracy"]
    assert server["train_loss",] == history[-1]["train_loss"]
    assert server["round_seconds_sum",] == pytest.approx(sum(line["seconds"] for line in history))
    assert server["run_bytes_total", "edge_up"] == sum(line["bytes"]["edge_up"] for line in history)
    assert server["verdicts_total", "kept", "device"] == edge["verdicts_total", "kept", "device"] == kept > 0
    assert sent < device["link_bytes_total", "sent", "parent"] < edge["link_bytes_total", "received", "children"]
    assert server["children_connected",] == edge["children_connected",] == edge["parent_connected",] == 1
    assert device["replies_total", "update"] + device["replies_total", "abstained"] == device["round",]
    assert device["node_info", "device-0", "client"] == 1
    assert all(node["last_success_timestamp_seconds",] > 1e9 for node in (server, edge, device))
    assert not re.search(r"device-\d|edge-\d|recall", str(list(server)))

    for name, role in zip(logs, ("server", "edge", "client"), strict=True):
        assert {(line["node"], line["role"]) for line in logs[name]} == {(name, role)}
        assert [line["round"] for line in logs[name] if "round" in line][:done] == list(range(1, done + 1))
    rounds = [line for line in logs["server"] if "round" in line]
    assert [line["bytes"] for line in rounds] == [line["bytes"] for line in history]
    assert sum(line["verdicts"].get("kept", 0) for line in rounds) == kept
    assert {line.get("peer") for line in logs["edge-0"]} == {None, "device-0", "device-1"}


def test_a_json_log_quotes_no_cell_and_the_device_keeps_the_whole_message(tmp_path):
    rows = "".join(f"{i % 7 + i % 2},{'ab'[i % 2]}\n" for i in range(40))
    files = {"public": rows, "test": rows, "device-0": rows + "1,Secret\n", "device-1": rows + "Secret,a\n"}
    for name, text in files.items():
        (tmp_path / f"{name}.csv").write_text("x,y\n" + text)
    data = {"data.public": "public.csv", "data.test": "test.csv", "data.label": "y"}
    with Deployment(tmp_path, 0, 2, {**data, "server.rounds": 1}) as fleet:
        fleet.start("server")
        for name in fleet.devices:
            place = ["--state", tmp_path / name, "--edge", fleet.address["server"]]
            fleet.launch(name, ["client", *place, "--data", tmp_path / f"{name}.csv", *JSON])
        assert [fleet.wait(name) for name in fleet.devices] == [0, 2]
    # One skips a row, and says so once. The other can neither describe its rows nor train on them.
    for name, expected in zip(fleet.devices, (["warning"], ["warning", "error"]), strict=True):
        assert "Secret" not in fleet.log(name) and "Secret" in (tmp_path / name / "rows.log").read_text()
        levels = [line["level"] for line in objects(fleet.log(name)) if "rows.log" in line.get("withheld", "")]
        assert levels == expected


@pytest.mark.parametrize("address", ["70000", "no port", "taken"])
def test_an_address_that_metrics_cannot_have_is_bad_input(tmp_path, address):
    with socket.create_server(("127.0.0.1", 0)) as taken, Deployment(tmp_path, 0, 1) as fleet:
        fleet.start("device-0", extra=["--metrics", taken.getsockname()[1] if address == "taken" else address])
        assert fleet.wait("device-0") == 2
        assert fleet.log("device-0").startswith("error: --metrics ")


def test_a_node_does_not_load_prometheus_unless_asked():
    code = "import sys, fedtier.cli.main, fedtier.client.service; sys.exit('prometheus_client' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def fedtier(folder, *arguments, **variables):
    command = [Path(sys.executable).with_name("fedtier"), *arguments]
    environment = {"FEDTIER_LOG_FORMAT": "json", **variables}
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    return done.returncode, objects(done.stderr)


def test_errors_at_exit_are_json_and_a_users_text_stays_in_its_message(tmp_path):
    forged = 'x\n{"level": "info"}\x1b[2J'
    status, (line,) = fedtier(tmp_path, "simulate", forged)
    assert (status, line["exit_status"], line["level"]) == (2, 2, "error") and forged in line["message"]
    status, lines = fedtier(tmp_path, "edge")
    assert (status, lines[-1]["level"], lines[-1]["role"]) == (2, "error", "edge") and "--state" in lines[-1]["message"]


def test_flowers_lines_warnings_stray_output_and_a_crash_are_json(tmp_path):
    (tmp_path / "c.toml").write_text('model.source = "mine:make"\nserver.rounds = 2\ntopology = {edges=0, devices=2}\n')
    (tmp_path / "mine.py").write_text(
        "import logging, os, warnings, flwr.common, torch, fedtier.server.folder as folder\n"
        "flwr.common.log(logging.WARNING, 'from Flower')\n"
        "warnings.warn('from Python')\n"
        "os.write(2, b'from C \\xff\\n')\n"
        "folder.RunFolder.finish = lambda *_: 1 / 0\n"
        "make = lambda shape, outputs: torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(64, outputs))\n"
    )
    status, lines = fedtier(tmp_path, "simulate", "c.toml", FORCE_COLOR="1")
    sources = {(line["logger"], found[0]) for line in lines if (found := re.search(r"from \w+", line["message"]))}
    assert sources == {("flwr", "from Flower"), ("py.warnings", "from Python"), ("fedtier.stderr", "from C")}
    assert [line["message"][:9] for line in lines if line["message"].startswith("round")] == ["round 1/2", "round 2/2"]
    (crash,) = (line for line in lines if "traceback" in line)
    assert status == crash["exit_status"] == 1 and "ZeroDivisionError" in crash["traceback"]
