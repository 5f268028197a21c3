"""The metrics that a model is judged by, and how each is written."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from fedtier.common.text import first_few, printable
from fedtier.report import units
from fedtier.report.html.axes import Axis

Scores = dict[int, float]  # by seed
MOST_IN_A_LINE = 8  # metrics
ALARM_SHARES = ("alarms", "false_alarms", "detected")
BESIDE_METRICS = ("rows", "site", "sites", "devices", "capped", "unscored")


@dataclass(frozen=True)
class Measure:
    key: str  # in `metrics`
    label: str
    percent: bool = True
    sign: int = 1  # −1 where lower is better

    def of(self, metrics: Mapping[str, Any]) -> float:
        """NaN for what is absent or not finite, which JSON gives as None."""
        value = metrics.get(self.key)
        return float(value) if isinstance(value, int | float) and math.isfinite(value) else math.nan

    def figure(self, value: float) -> str:
        """The value without its unit, for a column under `heading`."""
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

    def difference(self, value: float) -> str:
        """A difference with its sign. Shares differ by percentage points, which the caller names."""
        size = abs(value) * 100**self.percent
        if self.percent and size < 0.05:  # which one decimal would show as 0.0
            text = f"{size:.2f}"
        else:
            text = f"{size:,.1f}" if (self.percent or size >= 1) and size < 1e9 else f"{size:.2g}"
        return "0" if text in ("0", "0.00") else "+−"[value < 0] + text

    def axis(self, label: str = "") -> Axis:
        """`label` is the column that is predicted, whose unit an error has."""
        unit = f", in units of {label}" if self is RMSE and label else ""
        return Axis(self.label + unit, "share" if self.percent else "number")

    @property
    def direction(self) -> str:
        return " Lower is better." * (self.sign < 0)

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
ROC_AUC, PR_AUC = Measure("roc_auc", "ROC AUC"), Measure("pr_auc", "PR AUC")
BESIDE_RMSE = [Measure("r2", "R²", percent=False), Measure("mae", "MAE", percent=False)]
MEASURES = {measure.key: measure for measure in (LOSS, ACCURACY, BALANCED, ROC_AUC, PR_AUC, RMSE, R2, BACKDOOR)}


def as_named(metrics: Iterable[str]) -> list[Measure]:
    """Metrics under their keys. Those of a user's own tell nothing of their units, or of which way is better."""
    return [Measure(name, name, percent=name in ALARM_SHARES) for name in metrics]


def measures_in(metrics: Mapping[str, Any], main: Measure) -> list[Measure]:
    """The measures to show of a run that is judged by `main`. Only a user's task is judged by its loss."""
    if main is LOSS:
        return [LOSS, *as_named(name for name in metrics if name != LOSS.key)]
    return [measure for measure in MEASURES.values() if measure.key in metrics and measure is not LOSS]


def of_fleet(device_metrics: Mapping[str, Any]) -> dict[str, Any]:
    """The metrics at the top of a summary's `device_metrics`, or of one of its sites or devices."""
    return {key: value for key, value in device_metrics.items() if key not in BESIDE_METRICS}


def has_classes(metrics: Mapping[str, Any]) -> bool:
    return isinstance(metrics.get("recall"), dict)


def listed(metrics: Mapping[str, Any]) -> str:
    """A user's own metrics, for a terminal."""
    return first_few([f"{printable(m.label):.40} {m.phrase(m.of(metrics))}" for m in as_named(metrics)], MOST_IN_A_LINE)


def headline(metrics: Mapping[str, Any], main: Measure) -> str:
    """A model's quality, for a terminal."""
    if not metrics:
        return "no scores"
    if main is LOSS or not (main.key in metrics or has_classes(metrics)):  # users' clients name their own
        return listed(metrics)
    if main is ROC_AUC:
        return ", ".join(f"{m.label} {m.phrase(m.of(metrics))}" for m in (ROC_AUC, PR_AUC))
    if main is RMSE:
        return f"RMSE {units.number(RMSE.of(metrics))}, R² {units.number(R2.of(metrics))}"
    return f"accuracy {ACCURACY.phrase(ACCURACY.of(metrics))}, balanced {BALANCED.phrase(BALANCED.of(metrics))}"


def alarms(threshold: float | None, metrics: Mapping[str, Any]) -> str:
    """What a run's threshold raises on the test rows. Empty if it has none."""
    if threshold is None:
        return ""
    among = {"false_alarms": "normal rows", "detected": "faults"} if "detected" in metrics else {"alarms": "the rows"}
    raised = " and ".join(f"{metrics[key]:.1%} of {rows}" for key, rows in among.items() if key in metrics)
    return f"threshold {units.number(threshold)}" + f", raised on {raised}" * bool(raised)


def mean_and_deviation(scores: Scores) -> tuple[float, float]:
    values = list(scores.values())
    return float(np.mean(values)), float(np.std(values, ddof=1)) if len(values) > 1 else 0.0
