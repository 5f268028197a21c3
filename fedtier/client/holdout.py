"""Which of a device's rows are kept out of training, to score models on."""

from dataclasses import dataclass

import numpy as np

from fedtier.common.config.settings import Settings
from fedtier.common.runtime.seeds import generator
from fedtier.common.task.examples import Examples, Rows
from fedtier.common.task.sampling import strata
from fedtier.common.task.sums import FEWEST_ROWS
from fedtier.data.splits.grouped import holdout


@dataclass(frozen=True)
class DeviceRows:
    """No row is in two parts. The last two may be empty."""

    training: Rows
    steering: Rows  # what choices are made on, and what each round is scored on
    reported: Rows  # scored once, at the end, so that no choice flatters the result


def divided(rows: Rows, settings: Settings, name: str, test: Rows | None = None) -> DeviceRows:
    """Hold out `client.holdout` of the rows, half for each purpose. At least one row is left to train on.

    A device that has `test` rows reports on those, and steers by all that it holds out.
    """
    if not (share := settings.client.holdout) or len(rows) < 2:
        return DeviceRows(rows, rows.none(), test or rows.none())
    rng = generator(settings.seed, "holdout", name)
    training, held = _parted(rows, share, rng)
    if test is not None:
        return DeviceRows(training, held, test)
    # Fewer rows cannot be reported on, so on a small device that purpose comes first.
    reported, steering = _parted(held, min(0.5, 1 - FEWEST_ROWS / max(FEWEST_ROWS, len(held))), rng)
    return DeviceRows(training, steering, reported)


def _parted(rows: Rows, share: float, rng: np.random.Generator) -> tuple[Rows, Rows]:
    """The rest, and about `share` of each class. Groups stay whole, unless there are too few to spare one."""
    chosen = np.zeros(len(rows), bool)
    if isinstance(rows, Examples) and rows.group is not None and share:
        # Groups are known by their first rows, as their numbers depend on what else was in the table.
        _, first, groups = np.unique(rows.group.numpy(), return_index=True, return_inverse=True)
        chosen = holdout(rows.y, first[groups], share, rng)
    if not chosen.any() and (count := min(round(share * len(rows)), len(rows) - 1)) > 0:
        # Evenly spaced along the classes: rounding class by class would hold out nothing of a small device.
        places = (np.arange(count) + rng.random()) * len(rows) / count
        chosen[np.concatenate(strata(rows.y, rng))[places.astype(np.int64)]] = True
    return rows.take(np.flatnonzero(~chosen)), rows.take(np.flatnonzero(chosen))
