"""The metrics that a model is judged by, and how each is written."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from fedtier.report import units

Scores = dict[int, float]  # by seed


@dataclass(frozen=True)
class Measure:
    key: str  # in `metrics`
    label: str
    percent: bool = True
    sign: int = 1  # −1 where lower is better

    def of(self, metrics: Mapping[str, Any]) -> float:
        """NaN for what is not finite, which JSON gives as None."""
        value = metrics[self.key]
        return math.nan if value is None or math.isinf(value) else float(value)

    def figure(self, value: float) -> str:
        """Under its `heading`."""
        return f"{100 * value:.1f}" if self.percent and abs(value) < 10 else units.number(value * 100**self.percent)

    def phrase(self, value: float) -> str:
        return self.figure(value) + "%" * (self.percent and not math.isnan(value))

    def with_spread(self, scores: Scores) -> str:
        if not scores:
            return units.NONE
        mean, deviation = mean_and_deviation(scores)
        if len(scores) == 1 or not math.isfinite(mean):
            return self.figure(mean)
        return f"{self.figure(mean)} ± {self.figure(deviation if self.percent else float(f'{deviation:.2g}'))}"

    @property
    def heading(self) -> str:
        return self.label + ", %" * self.percent

    @property
    def title(self) -> str:
        return self.label[0].upper() + self.label[1:]


ACCURACY, BALANCED = Measure("accuracy", "accuracy"), Measure("balanced_accuracy", "balanced accuracy")
RMSE, R2 = Measure("rmse", "RMSE", percent=False, sign=-1), Measure("r2", "R²")
BACKDOOR = Measure("attack_success", "backdoor works", sign=-1)
LOSS = Measure("loss", "loss", percent=False, sign=-1)
MEASURES = {measure.key: measure for measure in (LOSS, ACCURACY, BALANCED, RMSE, R2, BACKDOOR)}


def mean_and_deviation(scores: Scores) -> tuple[float, float]:
    values = list(scores.values())
    return float(np.mean(values)), float(np.std(values, ddof=1)) if len(values) > 1 else 0.0
