"""Training settings that suit the size of the user's table, where the user has chosen none."""

import math

import torch

from fedtier.common.config.settings import Settings
from fedtier.common.training.decay import decay_for, effective_of, follows_data
from fedtier.data.census import Census, class_rows
from fedtier.data.trial import Trial

UNKNOWN_DECAY = 0.001  # where the server is told nothing of the devices' rows
STEPS = (20, 200)  # for a device of average size: at least, and at most


def suited(settings: Settings, trial: Trial) -> Settings:
    client, chosen = settings.client, dict[str, float]()
    if not follows_data(settings, trial.spec):
        return settings
    census = Census() if trial.paths else trial.census  # the rows of the user's own clients are unknown
    shared = trial.pools.shared.none() if trial.spec.unlabelled_public else trial.pools.shared
    effective = float(sum(census.sizes) + len(shared))
    if trial.spec.shares:
        effective = effective_of(torch.from_numpy(census.classes + class_rows(shared, trial.spec)))
    if client.decay is None:
        chosen["decay"] = decay_for(effective) if census.sizes else UNKNOWN_DECAY
    if client.steps is None and client.epochs is None and census.sizes:
        usual = census.mean_rows / client.batch
        # Whole passes, so that a device with more rows moves the model further without being believed about them.
        if usual <= STEPS[1] and census.largest / client.batch <= 10 * STEPS[1]:
            chosen["epochs"] = min(STEPS[0], math.ceil(STEPS[0] / usual))
        else:
            chosen["steps"] = STEPS[1]
    return settings.model_copy(update={"client": client.model_copy(update=chosen)})
