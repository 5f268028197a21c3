"""Made-up logs of water pumps, for whoever has none at hand. They say nothing about pumps."""

from pathlib import Path

import numpy as np

from fedtier.onboarding.sample import Columns, write_tables

HISTORY, TODAY = "pumps.csv", "today.csv"
PUMPS = 4
DAYS, ROWS_PER_DAY = 14, 144
START = np.datetime64("2024-03-04T00:00:00")
LEAK = (15, 17)  # hours of the first pump's last day


def pump(number: int, rng: np.random.Generator) -> Columns:
    """Demand drives every sensor. In a leak each stays within its usual range, but they no longer fit together."""
    rows = np.arange((DAYS + 1) * ROWS_PER_DAY)
    hours = 24 * rows / ROWS_PER_DAY
    swell = np.convolve(rng.normal(0, 0.05, len(rows)), 0.9 ** np.arange(40))[: len(rows)]
    demand = 1 - 0.35 * np.cos(hours * 2 * np.pi / 24) + swell + rng.normal(0, 0.03)
    leak = (number == 0) & (hours >= 24 * DAYS + LEAK[0]) & (hours < 24 * DAYS + LEAK[1])
    flow, pressure, current, temperature = rng.normal(0, [0.8, 0.03, 0.15, 0.3], (len(rows), 4)).T
    return {
        "time": START + (hours * 3600).round().astype("m8[s]"),
        "pump": np.full(len(rows), f"pump-{number + 1}"),
        "flow": (flow + 40 * demand - 12 * leak).round(1),
        "pressure": (pressure + 6 - 1.5 * demand - 0.3 * leak).round(2),
        "current": (current + 5 + 7 * demand).round(2),
        "temperature": (temperature + 35 + 10 * demand).round(1),
    }


def write_logs(folder: Path) -> list[Path]:
    rng, past = np.random.default_rng(0), DAYS * ROWS_PER_DAY
    pumps = [pump(number, rng) for number in range(PUMPS)]
    logged = rng.random((past, len(pumps))) > 0.01  # some readings are lost
    logged[5 * ROWS_PER_DAY : 6 * ROWS_PER_DAY, -1] = False  # and one pump is off for a day
    history = {name: np.stack([one[name][:past] for one in pumps], 1)[logged] for name in pumps[0]}
    today = {name: cells[past:] for name, cells in pumps[0].items() if name != "pump"}
    return write_tables(folder, {HISTORY: history, TODAY: today})
