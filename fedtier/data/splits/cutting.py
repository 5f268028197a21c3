"""Which rows of a source are held out for the test, and which become public."""

from dataclasses import dataclass

import numpy as np

from fedtier.common.config.settings import Settings
from fedtier.common.errors import InputError
from fedtier.common.runtime.seeds import generator
from fedtier.common.task.examples import Indices
from fedtier.common.task.sampling import are_amounts, class_wise
from fedtier.data.splits.grouped import holdout, last_rows, whole_groups
from fedtier.data.stacking import groups as groups

TEST_SHARE = 0.2
MOST_PUBLIC = 1000  # unless the settings say otherwise
FEWEST_PUBLIC = 20  # a handful of rows gives such wrong scales that training diverges


@dataclass(frozen=True)
class Site:
    devices: list[str]
    test: Indices  # into the trial's test rows


def held_out(
    y: np.ndarray,
    owners: np.ndarray,
    sites: list[str],
    share: float,
    settings: Settings,
    group: Indices | None = None,
    time: np.ndarray | None = None,
) -> np.ndarray:
    """A mask of the test rows. `owners` and `group` number each row's device and group; `sites` are the devices'."""
    rng = generator(settings.seed, "test")
    if settings.data.split == "time":
        if time is None:
            raise InputError('data.split = "time" needs a column of times. Set data.time, or split by "last".')
        return np.asarray(time > cut_off(time, share))
    if settings.data.split == "devices":
        return _whole_devices(owners, sites, share, group, rng)
    if settings.data.split == "last":
        return last_rows(groups(owners, len(sites)), group, share)
    return holdout(y, group, share, rng, spare=2)  # a group for the public rows, and one to train on


def cut_off(time: np.ndarray, share: float) -> float:
    """The last moment to train on, after which about `share` of the rows lie."""
    earlier = time[time < time.max()]
    return float(min(np.quantile(time, 1 - share, method="lower"), earlier.max(initial=-np.inf)))


def _whole_devices(
    owners: np.ndarray, sites: list[str], share: float, group: Indices | None, rng: np.random.Generator
) -> np.ndarray:
    if len(sites) < 2:
        raise InputError('data.split = "devices" needs two devices or more. Set data.device, or split by "rows".')
    # Evenly spaced along the sites, so that each gives its share.
    order = sorted(rng.permutation(len(sites)), key=lambda device: sites[device])
    count = min(len(sites) - 1, max(1, round(share * len(sites))))
    chosen = np.isin(owners, [order[int((i + 0.5) * len(order) / count)] for i in range(count)])
    if group is None:
        return chosen
    widened = np.isin(group, group[chosen])
    if widened.mean() > (1 + chosen.mean()) / 2:
        raise InputError(
            'data.split = "devices" leaves too little to train on, as most values of data.group are on a held-out '
            'device too. Split by "rows", or set data.group = "" if each device has subjects of its own.'
        )
    return widened


def public_rows(y: np.ndarray, settings: Settings, group: Indices | None = None) -> Indices:
    """Taken class-wise. Most of a rare class stays with the devices: half of the public rows never train."""
    size, most = settings.data.public, 0.5
    if not isinstance(size, int):
        size, most = min(MOST_PUBLIC, len(y) // 10), 0.25
        fewest = min(FEWEST_PUBLIC, len(y) // 3)
        if size < fewest and 2 * fewest >= FEWEST_PUBLIC and not settings.data.released:  # a handful would not help
            size, most = fewest, 1 / 3
    if size > len(y) // 2:
        raise InputError(f"data.public = {size} is above half of the source's {len(y)} rows. Use fewer.")
    rng = generator(settings.seed, "public")
    if group is not None and size:
        return np.flatnonzero(whole_groups(y, group, lambda rows, classes: min(size / classes, most * rows), 1, rng))
    taken = class_wise(y, size, rng, most)
    if are_amounts(y) or not size:
        return taken
    # A class with no public row is not learnt at all, so each gives one if it has another.
    absent = np.setdiff1d(np.flatnonzero(np.bincount(y) > 1), y[taken])
    room = size - len(taken) if isinstance(settings.data.public, int) else len(absent)
    return np.sort(np.r_[taken, *(rng.choice(np.flatnonzero(y == label), 1) for label in absent[:room])])
