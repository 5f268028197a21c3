"""Training settings that suit the size of the user's table, where the user has chosen none."""

import math
from typing import TYPE_CHECKING

import numpy as np

from fedtier.common.config.presets import BOLD_RATE, preset_for
from fedtier.common.config.settings import Settings
from fedtier.common.runtime.arrays import loaded_torch, to_numpy
from fedtier.common.task.examples import Rows
from fedtier.common.task.parts import in_memory
from fedtier.common.task.spec import TaskSpec
from fedtier.common.training.decay import decay_for, effective_of, follows_data
from fedtier.data.census import Census, class_rows
from fedtier.data.trial import Trial

if TYPE_CHECKING:
    from torch.optim import Optimizer

UNKNOWN_DECAY = 0.001  # where the server is told nothing of the devices' rows
MUCH_DATA = 5000  # effective rows
SHORT_VISIT = 50  # steps
STEPS = (20, 200)  # for a device of average size: at least, and at most
PACED = ("default", "lean")  # the presets under which a large device takes no longer than a usual one
ANOMALY_STEPS = (5, 40)  # the same
ANOMALY_DECAY = 5.0  # with as many inputs as rows
UNWHITENED_RATE = 0.02  # a window's steps are much alike, and without public rows nothing evens that out
LAGS = 24
FOLDS = 5
NOISY = 2  # the steps of the horizon times the share of noise, above which whitening is off
USUAL_NOISE = 0.3
FORECAST_VISIT = 4.0  # the rate times the steps of a visit, at most


def _overlap(spec: TaskSpec) -> float:
    """How many forecasts in a row are surprised by the same event, and so count as one."""
    timing = spec.schema.timing
    assert timing
    return max(1.0, timing.steps_ahead)


def _unexplained(spec: TaskSpec, public: Rows) -> float:
    """The share of a forecast's change that a linear fit to the window leaves. The less noise, the less decay."""
    if spec.classes or len(public) < 4 * LAGS or not (past := spec.schema.past):
        return USUAL_NOISE
    rows = in_memory(public.take(np.arange(0, len(public), len(public) // 2000 + 1)))
    windows = to_numpy(rows.x)
    own = windows[:, -LAGS:, past.start].astype(np.float64) * (spec.schema.features[-1].scale / spec.scale)
    x, change = np.c_[own, np.ones(len(own))], to_numpy(rows.y) - own[:, -1]
    left = change - x @ np.linalg.lstsq(x, change)[0]
    noise = left @ left / (len(x) - x.shape[1])
    if past.start and (lags := min(LAGS, len(x) // 6 // past.start)):
        # So many inputs would fit overlapping windows by chance, so each block is predicted from the others.
        x = np.c_[x, windows[:, -lags:, : past.start].reshape(len(x), -1)]
        folds = (np.arange(len(x)) * FOLDS // len(x) == fold for fold in range(FOLDS))
        left = np.concatenate([change[out] - x[out] @ np.linalg.lstsq(x[~out], change[~out])[0] for out in folds])
        noise = min(noise, np.mean(left**2))
    return float(np.clip(noise / (np.mean(change**2) or 1), 0.01, 1))


def _paced(settings: Settings) -> bool:
    return settings.preset in PACED and not settings.data.released


def _usual_rows(census: Census) -> int:
    """Of the device that is two thirds of the way up, which is never the largest of several."""
    return sorted(census.sizes)[2 * (len(census.sizes) - 1) // 3]


def _average_rows(settings: Settings, census: Census) -> float:
    return min(census.mean_rows, _usual_rows(census)) if _paced(settings) else census.mean_rows


def _work(settings: Settings, census: Census) -> dict[str, float]:
    """Whole passes, so that a device with more rows moves the model further without being believed about them."""
    client, usual = settings.client, _usual_rows(census)
    one_pass = _average_rows(settings, census) / client.batch
    epochs = min(STEPS[0], math.ceil(STEPS[0] / one_pass)) if one_pass else STEPS[0]
    if not _paced(settings):
        few = one_pass <= STEPS[1] and census.largest / client.batch <= 10 * STEPS[1]
        return {"epochs": epochs} if few else {"steps": STEPS[1]}
    if usual / client.batch > STEPS[1]:
        return {"steps": STEPS[1]}
    most = epochs * math.ceil(usual * (1 + (client.mix or 0)) / client.batch)
    return {"epochs": epochs, "most_steps": client.most_steps or max(STEPS[0], most)}


def suited(settings: Settings, trial: Trial) -> Settings:
    client, chosen = settings.client, dict[str, float]()
    if trial.spec.anomaly:
        return _for_anomalies(settings, trial)
    if not follows_data(settings, trial.spec):
        return settings
    census = Census() if trial.paths else trial.census  # the rows of the user's own clients are unknown
    shared = trial.pools.shared.none() if trial.spec.unlabelled_public else trial.pools.shared
    effective = float(sum(census.sizes) + len(shared))
    if trial.spec.shares:
        effective = effective_of(census.classes + class_rows(shared, trial.spec))
    if trial.spec.schema.past:
        effective /= _overlap(trial.spec) * _unexplained(trial.spec, shared)
    if trial.spec.schema.has_windows and not len(trial.pools.shared) and "lr" not in client.model_fields_set:
        chosen["lr"] = UNWHITENED_RATE
    if client.decay is None:
        chosen["decay"] = decay_for(effective) if census.sizes else UNKNOWN_DECAY
    if client.steps is None and client.epochs is None and census.sizes:
        usual = census.mean_rows / client.batch
        chosen |= _work(settings, census)
        # With much data and short visits, the rounds end long before the model has learnt what it could. But the
        # weight of a rare class would make such steps diverge.
        much = effective >= max(MUCH_DATA, sum(census.sizes) / 2) and usual <= SHORT_VISIT
        if trial.spec.classes and much and not trial.spec.schema.has_windows and "lr" not in client.model_fields_set:
            chosen["lr"] = BOLD_RATE
        # A long visit has steps to spare, and smaller ones leave a forecast less noisy.
        if trial.spec.schema.past and not trial.spec.classes and len(shared) and "lr" not in client.model_fields_set:
            steps = chosen.get("steps") or chosen["epochs"] * max(1.0, usual)
            chosen["lr"] = round(min(client.lr, FORECAST_VISIT / steps), 2)
    return settings.model_copy(update={"client": client.model_copy(update=chosen)})


def without_whitening_of_noise(settings: Settings, trial: Trial) -> Settings:
    """Whitening speeds up the faint directions of a window. Where noisy forecasts overlap, those hold mostly chance."""
    spec = trial.spec
    if not spec.schema.past or spec.classes or spec.unlabelled_public or not follows_data(settings, spec):
        return settings
    noisy = _overlap(spec) * _unexplained(spec, trial.pools.shared) > NOISY
    return settings.adapted({"client.whiten": False}) if noisy else settings


def suited_to_optimizer(settings: Settings, optimizer: "Optimizer | None") -> Settings:
    """A task's own optimiser other than SGD gets the compression that the preset has for `adamw`."""
    if optimizer is None or isinstance(optimizer, loaded_torch().optim.SGD):
        return settings
    return settings.adapted(preset_for(settings.preset, "adamw"))


def _for_anomalies(settings: Settings, trial: Trial) -> Settings:
    """Two passes over a device of average size, and a decay that keeps few rows from being learnt by heart."""
    client, census, chosen = settings.client, trial.census, dict[str, float]()
    if settings.model.source != "mlp" or client.optimizer != "adamw" or trial.paths or not census.sizes:
        return settings
    if client.decay is None:
        chosen["decay"] = float(f"{min(1.0, ANOMALY_DECAY * trial.spec.shape[-1] / sum(census.sizes)):.1g}")
    if client.steps is None and client.epochs is None:
        steps = round(2 * _average_rows(settings, census) / client.batch)
        chosen["steps"] = min(ANOMALY_STEPS[1], max(ANOMALY_STEPS[0], steps))
    return settings.model_copy(update={"client": client.model_copy(update=chosen)})
