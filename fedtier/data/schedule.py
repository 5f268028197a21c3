"""Training settings that suit the size of the user's table, where the user has chosen none."""

import math
from dataclasses import replace

import torch

from fedtier.common.config.settings import Settings
from fedtier.common.training.decay import decay_for, effective_rows, follows_data
from fedtier.data.trial import Trial

UNKNOWN_DECAY = 0.001  # where the server does not see the devices' rows
STEPS = (20, 200)  # for a device of average size: at least, and at most


def suited(settings: Settings, trial: Trial) -> Settings:
    client, chosen = settings.client, dict[str, float]()
    if not follows_data(settings, trial.spec):
        return settings
    if trial.paths:  # their rows are unknown
        trial = replace(trial, devices={})
    y = torch.cat([rows.y for rows in (trial.pools.shared, *trial.devices.values())])
    effective = effective_rows(y, bool(trial.spec.shares))
    if client.decay is None:
        chosen["decay"] = decay_for(effective) if trial.devices else UNKNOWN_DECAY
    if client.steps is None and client.epochs is None and trial.devices:
        passes = [len(rows) / client.batch for rows in trial.devices.values()]
        usual = sum(passes) / len(passes)
        # Whole passes, so that a device with more rows moves the model further without being believed about them.
        if usual <= STEPS[1] and max(passes) <= 10 * STEPS[1]:
            chosen["epochs"] = min(STEPS[0], math.ceil(STEPS[0] / usual))
        else:
            chosen["steps"] = STEPS[1]
    return settings.model_copy(update={"client": client.model_copy(update=chosen)})
