"""A sensor's log, and limits so low that a few thousand rows count as large."""

import numpy as np

LOW_LIMITS = {"LARGE": 1000, "EXCERPT": 700, "BLOCK_ROWS": 64, "AT_ONCE": 512, "MERGED": 2000, "LEAST_SPREAD": 400}
LOW_LIMITS |= {"SPREAD_VALUES": 0, "PIECE": 8000}
HEADER = "time,visit,level,mode,flow,state\n"
TASKS = {
    "classes": {"data.label": "state", "data.time": "", "data.group": ""},
    "groups": {"data.label": "state", "data.time": "", "data.group": "visit"},
    "amounts in time": {"data.label": "flow", "data.time": "time", "data.group": ""},
    "anomalies": {"data.task": "anomaly", "data.label": "state", "data.classes": ["high"], "data.time": "time"},
    "windows": {"data.label": "state", "data.time": "time", "data.group": "", "data.window": 6},
    "forecast": {
        "data.label": "flow",
        "data.time": "time",
        "data.group": "",
        "data.window": "3h",
        "data.horizon": "5min",
    },
    "forecast in rows": {"data.label": "flow", "data.time": "time", "data.group": "", "data.horizon": 3},
    "forecast without times": {"data.label": "flow", "data.time": "", "data.group": "", "data.horizon": 2},
}


def lines(rows, seed=0):
    """A row a minute, with repeated times, long gaps, missing cells, a wild flow and a rare class."""
    rng = np.random.default_rng(seed)
    minutes = rng.choice([1, 0, 500], rows, p=[0.949, 0.05, 0.001]).cumsum()
    times = np.datetime64("2024-03-01T00:00:00") + minutes * np.timedelta64(60, "s")
    level = np.sin(minutes / 40) + rng.normal(0, 0.1, rows)
    flow = (3 * level + rng.normal(0, 0.1, rows)).round(3)
    flow[rows // 2] = 1e5
    state = np.where(level > 0, "high", "low").astype(object)
    state[rng.choice(rows, 9, replace=False)] = "fault"
    cells = np.array(
        [times.astype(str), np.arange(rows) // 25, level.round(3), rng.choice(["a", "b"], rows), flow, state], object
    ).T
    cells[:, 2:][rng.random((rows, 4)) < 0.01] = ""
    return [",".join(map(str, row)) + "\n" for row in cells]


def write_log(file, rows):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(HEADER + "".join(rows))
    return file
