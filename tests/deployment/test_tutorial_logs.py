"""The commands of the tutorial on logs, read from its page, with a deployment on loopback."""

import json
import re
import shlex
from pathlib import Path

import numpy as np
import pytest

from tests.deployment.fleet import Deployment
from tests.serving.logs import Pipe
from tests.test_manual import LOGS_TUTORIAL, blocks, lines_of, run
from tests.ward import rows_of

ROUNDS = ["--set", "server.rounds=8"]


def test_the_tutorial_leads_from_raw_logs_to_alarms_on_a_device(cli, tmp_path, monkeypatch):
    onnxruntime = pytest.importorskip("onnxruntime")
    lines = [line for language, block in blocks(LOGS_TUTORIAL) if language == "sh" for line in lines_of(block)]
    outputs, nodes = {}, []
    with Deployment(tmp_path, 0, 0) as fleet:
        for line in lines:
            if line.endswith(" &"):
                words = shlex.split(line.replace("127.0.0.1:9000", fleet.address["server"]))[1:-1]
                nodes.append(f"{words[0]}-{len(nodes)}")
                fleet.launch(nodes[-1], words + ROUNDS * (words[0] == "server"))
            elif line == "wait":
                fleet.finish(*nodes)
            else:
                if piped := re.search(r" < (\S+)", line):
                    monkeypatch.setattr("sys.stdin", Pipe(Path(piped[1]).read_bytes().splitlines(True)))
                outputs[" ".join(line.split()[:2])] = run(cli, re.sub(r" < \S+", "", line))

    assert 'split = "time"' in outputs["cat pumps.toml"] and "persistence" in outputs["fedtier simulate"]
    assert all(Path(name).exists() for name in re.findall(r"`(runs/\S+)`", LOGS_TUTORIAL.read_text(encoding="utf-8")))
    assert len(json.loads(Path("site/run/summary.json").read_text())["device_thresholds"]) == 4

    answers = rows_of(Path("answers.csv").read_text())
    alarms = {row["time"][11:16]: float(row["score"]) for row in rows_of(outputs["awk -F,"])}
    leak = [alarms[f"{hour}:{minute}0"] for hour in (15, 16) for minute in range(6)]
    false = [score for time, score in alarms.items() if not "15:00" <= time < "18:00"]
    assert len(answers) == len(rows_of(Path("forecast.csv").read_text())) == 144
    assert len(false) <= 6 and max(false, default=0) < min(leak) / 2

    sensors = ["flow", "pressure", "current", "temperature"]
    feed = {name: np.array([float(row[name]) for row in answers]) for name in sensors}
    feed |= {"time": np.array([row["time"] for row in answers], "M8[s]").astype(float), "pump": np.full(144, "me")}
    predicted, scores = onnxruntime.InferenceSession("pump-1.onnx").run(None, feed)
    assert predicted.tolist() == [int(row["prediction"]) for row in answers]
    assert scores == pytest.approx([float(row["score"]) for row in answers], rel=1e-3, abs=1e-3)
