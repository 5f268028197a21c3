"""Whose rows are whose: devices and sites, from columns or from files and folders."""

import logging
import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from fedtier.common.config.settings import Data
from fedtier.common.errors import InputError
from fedtier.data.files.tables.delimited import UNPACK
from fedtier.data.schema.levels import Levels, level, levels_of
from fedtier.data.schema.personal import are_people
from fedtier.data.table import Table, key

log = logging.getLogger(__name__)
LONGEST_NAME = 200


@dataclass(frozen=True)
class Owners:
    names: list[str]  # by site, then by name; one empty name where the data says nothing of devices
    sites: list[str]  # of each device; empty names where the data says nothing of sites
    of_rows: np.ndarray  # into `names`
    real: dict[str, str] = field(default_factory=dict)  # by its pseudonym, each name that is a person's

    @property
    def known(self) -> bool:
        return self.names != [""]

    def in_data(self, name: str) -> str:
        """How the data names this device or site."""
        return self.real.get(name, name)


def owner_columns(table: Table, settings: Data) -> tuple[str | None, str | None]:
    """The names of the columns for devices and for sites."""
    if table.tensor is None:
        return settings.device, settings.site
    return settings.device or "device", settings.site or "site"  # as the reader of images names the folders


def owners_of(whole: Table, tables: Sequence[Table], settings: Data) -> Owners:
    """`whole` is `tables` end to end."""
    device, site = owner_columns(whole, settings)
    devices, sites = _named(whole, device, "data.device"), _named(whole, site, "data.site")
    if devices is None and len(tables) > 1:
        root = Path(os.path.commonpath([table.path.parent for table in tables]))
        paths = [table.path.relative_to(root) for table in tables]
        devices = _by_file(_file_names(paths), tables)
        if sites is None and len({path.parent for path in paths}) > 1:
            sites = _by_file([path.parent.as_posix() for path in paths], tables)
    if devices is None and sites:
        raise InputError(
            "data.site groups devices, but nothing names them. Set data.device (instead, if each site is one)."
        )
    if devices is None:
        return Owners([""], [""], np.zeros(whole.rows, np.int64))

    pairs = devices.codes if sites is None else sites.codes.astype(np.int64) * len(devices.keys) + devices.codes
    found = np.unique(pairs) if sites else np.arange(len(devices.keys))
    site_names = [sites.spellings[pair // len(devices.keys)] if sites else "" for pair in found]
    names = [devices.spellings[pair % len(devices.keys)] for pair in found]
    counts = Counter(names)
    names = [f"{site}/{name}" if counts[name] > 1 else name for site, name in zip(site_names, names, strict=True)]
    if long := [name for name in names + site_names if len(name) > LONGEST_NAME]:
        raise InputError(
            f"the name {long[0][:40]!r}… has more than {LONGEST_NAME} characters. Check data.device and data.site."
        )
    real: dict[str, str] = {}
    hides_sites = settings.redact and sites and are_people(site or "", sites.spellings)
    if hides_sites:
        site_names = _pseudonyms("site", site_names, real)
    # A device may have its site's name before its own.
    if settings.redact and (are_people(device or "", devices.spellings) or (hides_sites and len(counts) < len(names))):
        names = _pseudonyms("device", names, real)
    return Owners(names, site_names, np.searchsorted(found, pairs) if sites else pairs, real)


def _pseudonyms(tier: str, names: Sequence[str], real: dict[str, str]) -> list[str]:
    """Number the names, since a node's name is in its certificate and in every report. They are added to `real`."""
    numbered = {name: f"{tier}-{number}" for number, name in enumerate(dict.fromkeys(names))}
    real |= {pseudonym: name for name, pseudonym in numbered.items()}
    return [numbered[name] for name in names]


def _named(table: Table, name: str | None, setting: str) -> Levels | None:
    if name is None or key(name) not in table.columns:
        return None
    found = levels_of(column := table.columns[key(name)])
    spellings: dict[str, set[str]] = {}
    for text in column.texts:
        spellings.setdefault(level(text), set()).add(key(text))
    if merged := [" and ".join(sorted(texts)) for texts in spellings.values() if len(texts) > 1]:
        log.warning("%s: %.200s are one number, and so one name. Add a letter to any that differ", setting, merged[0])
    if (blank := np.flatnonzero(found.codes < 0)).size:
        raise InputError(
            f"{table.place(int(blank[0]))}, column {name!r}: "
            f"{setting} is missing in {len(blank):,} rows. Fill them in, or remove them."
        )
    return found


def _file_names(paths: Sequence[Path]) -> list[str]:
    """Name each file without its folder and endings such as .csv.gz, unless only those tell it from another."""
    stems = [Path(p.stem).stem if p.suffix.lower() in UNPACK else p.stem for p in paths]
    twins = Counter(zip((path.parent for path in paths), stems, strict=True))
    names = [path.name if twins[path.parent, stem] > 1 else stem for path, stem in zip(paths, stems, strict=True)]
    counts = Counter(names)
    return [(p.parent / name).as_posix() if counts[name] > 1 else name for p, name in zip(paths, names, strict=True)]


def _by_file(names: list[str], tables: Sequence[Table]) -> Levels:
    distinct = sorted({name for name, table in zip(names, tables, strict=True) if table.rows})
    codes = np.searchsorted(distinct, names).astype(np.int32)
    return Levels(distinct, distinct, np.repeat(codes, [table.rows for table in tables]))
