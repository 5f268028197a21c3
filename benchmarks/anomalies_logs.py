"""Made-up logs with faults, and real ones in the same form. Each is (device, readings, fault) for every device."""

import csv
import json
from pathlib import Path

import numpy as np
from scipy.signal import lfilter
from sklearn import datasets

DEVICES, ROWS = 8, 1500


def _faults(rng, x, share):
    """In place: a sensor that is off, sensors that read as at another moment, or an overload of all of them."""
    fault = rng.random(len(x)) < share
    spread, centre, normal = x.std(0), x.mean(0), x.copy()
    for row in np.flatnonzero(fault):
        kind, some = rng.integers(3), rng.choice(x.shape[1], 2, replace=False)
        if kind == 0:
            x[row, some[0]] += rng.choice([-1.5, 1.5]) * spread[some[0]]
        elif kind == 1:
            x[row, some] = normal[rng.integers(len(x)), some]
        else:
            x[row] = centre + 2.2 * (x[row] - centre)
    return fault


def _drifting(rng, columns):
    """Series with a spread of 1, each row of which resembles the one before."""
    return lfilter([0.6], [1, -0.8], rng.normal(size=(ROWS, columns)), axis=0)


def sensors(seed, modes=1, apart=0.0, share=0.0, columns=12, noise=0.3):
    """Three hidden factors drive the sensors, in another way in each mode.

    `apart` is how much the devices differ, and `share` that of the faults before the last fifth of the rows.
    """
    rng = np.random.default_rng(seed)
    mixes, centres = rng.normal(size=(modes, 3, columns)), 2.5 * rng.normal(size=(modes, columns))
    for device in range(DEVICES):
        mode = rng.choice(modes, ROWS // 30, p=rng.dirichlet(np.full(modes, 0.7))).repeat(30)
        x = np.einsum("rf,rfc->rc", _drifting(rng, 3), mixes[mode]) + centres[mode]
        x += noise * np.exp(apart * rng.normal(0, 0.3)) * rng.normal(size=x.shape) + apart * rng.normal(size=columns)
        yield f"device-{device}", x, _faults(rng, x, np.where(np.arange(ROWS) < 0.8 * ROWS, share, 0.04))


def skewed(seed):
    """Independent counts and sizes with long tails, which grow together in a fault. Isolation Forest suits these."""
    rng = np.random.default_rng(seed)
    for device in range(DEVICES):
        fault = rng.random(ROWS) < 0.03
        level = np.exp(0.9 * fault[:, None] * (rng.random((ROWS, 8)) < 0.7))
        yield (
            f"device-{device}",
            np.c_[rng.lognormal(0, 0.6, (ROWS, 5)) * level[:, :5], rng.poisson(2 * level[:, 5:])],
            fault,
        )


def recurring(seed):
    """One fault that looks the same every time, in a twentieth of the rows that are trained on."""
    rng = np.random.default_rng(seed)
    mix, shift = rng.normal(size=(3, 10)), rng.normal(size=10)
    for device in range(DEVICES):
        fault = rng.random(ROWS) < 0.05
        x = rng.normal(size=(ROWS, 3)) @ mix * np.where(fault, 0.5, 1)[:, None] + 0.5 * rng.normal(size=(ROWS, 10))
        yield f"device-{device}", x + 1.5 * fault[:, None] * shift, fault


def daily(seed):
    """One column with a daily cycle, and episodes in which it is shifted, noisy or swings too fast."""
    rng, hours = np.random.default_rng(seed), np.arange(ROWS)
    for device in range(DEVICES):
        x = rng.uniform(0.8, 1.2) * np.sin(hours * np.pi / 12 + rng.normal(0, 0.3)) + rng.normal(0, 0.15, ROWS)
        fault = np.zeros(ROWS, bool)
        for start in rng.choice(np.arange(ROWS - 290, ROWS - 30, 60), 1):
            span = slice(start, start + 24)
            x[span] += [1.0, rng.normal(0, 0.5, 24), 0.5 * np.sin(hours[span])][rng.integers(3)]
            fault[span] = True
        yield f"device-{device}", x[:, None], fault


# By name: the function of a seed, and the window in rows.
MADE_UP = {
    "correlated": (sensors, 0),
    "modes": (lambda seed: sensors(seed, modes=4), 0),
    "unlike-devices": (lambda seed: sensors(seed, apart=1.0), 0),
    "contaminated": (lambda seed: sensors(seed, modes=2, share=0.1), 0),
    "wide": (lambda seed: sensors(seed, columns=40, noise=0.15), 0),
    "skewed": (skewed, 0),
    "recurring": (recurring, 0),
    "daily": (daily, 24),
    "sensor-windows": (lambda seed: sensors(seed, columns=6), 16),
}


def nab(folder):
    """A folder of github.com/numenta/NAB with CSV files. The rows of its labelled windows are faults."""
    windows = json.loads((folder.parents[1] / "labels/combined_windows.json").read_text())
    for file in sorted(Path(folder).glob("*.csv")):
        times, values = zip(*list(csv.reader(file.read_text().splitlines()))[1:], strict=True)
        times, fault = np.array(times, "M8[s]"), np.zeros(len(times), bool)
        for start, stop in windows[f"{folder.name}/{file.name}"]:
            fault |= (times >= np.datetime64(start)) & (times <= np.datetime64(stop))
        yield file.stem, np.array(values, float)[:, None], fault


def _write_table(file, x, fault):
    header = ",".join([*(f"x{number}" for number in range(x.shape[1])), "label"])
    np.savetxt(file, np.c_[x, fault], "%.6g", ",", header=header, comments="")


def write_sample(table, file, most=6000):
    """Rows at random from a table of github.com/Minqi824/ADBench."""
    with np.load(table) as arrays:
        rows = np.random.default_rng(0).permutation(len(arrays["y"]))[:most]
        _write_table(file, arrays["X"][rows], arrays["y"][rows])


def write_tables(folder):
    """Two of scikit-learn's tables, in which a few rows of one class are the faults: malignant tumours, and fours."""
    rng = np.random.default_rng(0)

    def write(name, x, fault, share):
        kept = ~fault | (rng.random(len(x)) < share * (~fault).mean() / fault.mean())
        _write_table(folder / f"{name}.csv", x[kept], fault[kept])

    x, y = datasets.load_breast_cancer(return_X_y=True)
    write("cancer", x, y == 0, 0.1)
    x, y = datasets.load_digits(return_X_y=True)
    write("digits", x + rng.normal(0, 0.01, x.shape), y == 4, 0.05)  # no pixel is constant, or taken for a category


def write_logs(logs, folder, minutes=60):
    folder.mkdir()
    for name, x, fault in logs:
        times = np.datetime64("2024-01-01T00:00") + minutes * np.arange(len(x))
        with (folder / f"{name}.csv").open("w", newline="") as file:
            header = ["time", *(f"sensor_{number}" for number in range(x.shape[1])), "label"]
            csv.writer(file).writerows([header, *zip(times, *x.round(4).T.tolist(), fault.astype(int), strict=True)])
