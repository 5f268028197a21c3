"""Which site each test row comes from. Where the data names devices but no sites, each device is a site."""

import numpy as np

from fedtier.common.config.settings import Data
from fedtier.common.task.examples import Indices
from fedtier.data.own import Cut
from fedtier.data.reading import Labelled
from fedtier.data.schema.levels import level, look_up
from fedtier.data.splits.cutting import Site
from fedtier.data.splits.devices import owner_columns, owners_of
from fedtier.data.stacking import groups
from fedtier.data.table import key


def held_out_sites(cut: Cut, test: Indices) -> dict[str, Site]:
    """Find the sites of test rows that were cut from the source. `test` has their positions in it."""
    names, of_devices = _numbered(cut)
    return _sites(cut, names, of_devices[cut.owners.of_rows[test]])


def named_sites(cut: Cut, test: Labelled, data: Data) -> dict[str, Site]:
    """Find the sites of the rows of test files, which may name a site or a device as the source does."""
    names, of_devices = _numbered(cut)
    of_devices = np.append(of_devices, [-1, -1])  # for the negative codes of names that are unknown or missing
    device, site = (name and test.whole.columns.get(key(name)) for name in owner_columns(test.whole, data))
    devices = [level(cut.owners.in_data(name)) for name in cut.owners.names]
    of_rows: np.ndarray
    if site:
        of_rows = look_up(site, [level(cut.owners.in_data(name)) for name in names])
    elif device:
        of_rows = of_devices[look_up(device, devices)]
    elif len(test.files) > 1 and not (data.device or data.site):
        owners, places = owners_of(test.whole, test.files, data), {name: place for place, name in enumerate(devices)}
        of_rows = of_devices[[places.get(level(owners.in_data(name)), -1) for name in owners.names]][owners.of_rows]
    else:
        return {}
    return _sites(cut, names, of_rows[test.usable])


def _numbered(cut: Cut) -> tuple[list[str], Indices]:
    """The sites' names, and each device's place among them."""
    owned = [site or name for site, name in zip(cut.owners.sites, cut.owners.names, strict=True)]
    places = {name: place for place, name in enumerate(dict.fromkeys(owned))}
    return list(places), np.array([places[name] for name in owned])


def _sites(cut: Cut, names: list[str], of_rows: np.ndarray) -> dict[str, Site]:
    """Return the sites that have both training and test rows. `of_rows` is negative for a row of no site."""
    if cut.sites is None:
        return {}
    members: dict[str, list[str]] = {}
    for device, site in zip(cut.devices, cut.sites, strict=True):
        members.setdefault(site or device, []).append(device)
    tested = groups(of_rows.clip(-1) + 1, len(names) + 1)[1:]
    return {n: Site(members[n], rows) for n, rows in zip(names, tested, strict=True) if len(rows) and n in members}
