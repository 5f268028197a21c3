"""`default` beside FedAvg, with and without momentum, on unlike tasks with nothing tuned. Prints Markdown.

The method is developed on the first half of the tasks, and the second half is kept back to check it. Scores are means
over the seeds: accuracy in %, or an error. The lead is over the better FedAvg, paired by seed, with its standard error:
in points, or in % of the error. With --ablate, each part of `default` is turned off in turn, and the lead is over that.
"""

import argparse
import logging
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
import torch

import fedtier
from benchmarks.panel_tasks import DEVELOPMENT, KEPT_BACK, Entry
from benchmarks.presets import show

HALVES = {"development": DEVELOPMENT, "kept-back": KEPT_BACK, "all": DEVELOPMENT | KEPT_BACK}
RIVALS = {"fedavg": {"preset": "fedavg"}, "fedavgm": {"preset": "fedavg", "server.momentum": 0.7}}
PARTS = {
    "whitening": {"client.whiten": False},
    "calibration": {"client.calibrate": False},
    "momentum": {"server.momentum": 0.0},
    "averaging": {"server.averaging": False},
    "fine-tuning": {"edge.steps": 0},
    "shrinking": {"server.shrink": False},
    "reweighting": {"server.reweight": False},
    "lengthening": {"edge.gain": 1.0},
    "bounded weights": {"edge.weighting": "equal", "server.weighting": "equal"},
    "early stopping": {"server.best": False},
    "screening": {"edge.screen": False, "server.screen": False, "server.keep": "all"},
}


def summary(entry: Entry, seed: int, settings: dict, longer: int = 1) -> dict:
    torch.manual_seed(seed)
    with tempfile.TemporaryDirectory() as folder:
        arguments = entry.arguments(Path(folder))
        arguments["settings"] |= {"seed": seed, "server.baseline": False} | settings
        arguments["settings"]["server.rounds"] *= longer
        return fedtier.simulate(**arguments, out=Path(folder, "run"), progress=False).summary


def scores(entry: Entry, summaries: list[dict]) -> np.ndarray:
    values = np.array([found["metrics"][entry.measure] for found in summaries], float)
    return values if entry.is_error else 100 * values


def lead(entry: Entry, ours: np.ndarray, theirs: np.ndarray) -> str:
    gains = 100 * (theirs - ours) / theirs.mean() if entry.is_error else ours - theirs
    return f"{gains.mean():+.1f} ± {gains.std(ddof=1) / len(gains) ** 0.5:.1f}" + "%" * entry.is_error


def comparison(entry: Entry, seeds: range, longer: bool) -> list[str]:
    runs = [summary(entry, seed, {}) for seed in seeds]
    ours = scores(entry, runs)
    rivals = [scores(entry, [summary(entry, seed, rival) for seed in seeds]) for rival in RIVALS.values()]
    best = (min if entry.is_error else max)(rivals, key=np.mean)
    verdicts = sum((Counter(run["verdicts"]) for run in runs), Counter())
    lost, suspects = 1 - verdicts["kept"] / verdicts.total(), sum(len(run["suspects"]) for run in runs)
    means = [f"{values.mean():#.3g}" for values in (*rivals, ours)]
    return [
        entry.measure.replace("_", " "),
        *means,
        lead(entry, ours, best),
        f"{lost:.1%}",
        str(suspects),
        *([lead(entry, scores(entry, [summary(entry, seed, {}, 5) for seed in seeds]), ours)] if longer else []),
    ]


def ablation(entry: Entry, seeds: range) -> list[str]:
    ours, *others = (scores(entry, [summary(entry, seed, off) for seed in seeds]) for off in ({}, *PARTS.values()))
    return [lead(entry, ours, other) for other in others]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--half", choices=HALVES, default="all")
    parser.add_argument("--ablate", action="store_true")
    parser.add_argument("--longer", action="store_true", help="also give what five times the rounds add to `default`")
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)
    columns = (
        [*PARTS]
        if arguments.ablate
        else ["measure", *RIVALS, "default", "lead", "updates lost", "suspects", *["5× the rounds"] * arguments.longer]
    )
    show(["task", *columns])
    show(["---", *["---:"] * len(columns)])
    for name, entry in HALVES[arguments.half].items():
        seeds = range(entry.seeds)
        show([name, *(ablation(entry, seeds) if arguments.ablate else comparison(entry, seeds, arguments.longer))])


if __name__ == "__main__":
    main()
