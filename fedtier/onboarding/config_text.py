"""Settings written out as a commented CONFIG."""

import textwrap
from collections.abc import Mapping, Sequence
from typing import Any, cast

import tomlkit
from tomlkit import TOMLDocument
from tomlkit.items import Item, Table

from fedtier.common.config.keys import KEYS, meaning
from fedtier.common.config.loading import resolve
from fedtier.common.config.settings import SECTIONS, Settings
from fedtier.common.text import printable
from fedtier.data.schedule import suited
from fedtier.data.trial import Trial

WIDTH = 118


def _inline(value: Any) -> Item:
    """A mapping stays on its key's line, so that the comment above it still belongs to it."""
    if not isinstance(value, dict):
        return cast(Item, tomlkit.item(value))
    table = tomlkit.inline_table()
    table.update(value)
    return table


def toml(value: object) -> str:
    """A value as `--set` takes it."""
    return _inline(value).as_string()


def _add_comments(table: TOMLDocument | Table, texts: Sequence[str]) -> None:
    """Only printable characters stay: a line end would turn the rest into settings."""
    for text in texts:
        for line in textwrap.wrap(printable(text), WIDTH, break_on_hyphens=False, break_long_words=False):
            table.add(tomlkit.comment(line))


def config_text(heading: Sequence[str], values: Mapping[str, object], remarks: Mapping[str, Sequence[str]]) -> str:
    """`values` and `remarks` are by dotted key. A key with no remarks gets its meaning."""
    document = tomlkit.document()
    _add_comments(document, heading)
    document.add(tomlkit.nl())
    for section in ("", *SECTIONS):
        keys = [key for key in KEYS if key.rpartition(".")[0] == section and values.get(key) is not None]
        table = tomlkit.table() if section else document
        for key in keys:
            _add_comments(table, remarks.get(key) or [meaning(key).partition(" Unset: ")[0]])  # here it is set
            table.add(key.rpartition(".")[2], _inline(values[key]))
        if section and keys:
            document.add(section, table)
    return document.as_string()


def _assigned(settings: Settings) -> dict[str, object]:
    whole, given = settings.flattened(), settings.model_dump(exclude_unset=True)
    keys = [f"{name}.{key}" for name in SECTIONS for key in given.get(name, ())] + [*given.keys() - set(SECTIONS)]
    return {key: whole[key] for key in keys}


def chosen(settings: Settings) -> dict[str, object]:
    """What the user has set, as opposed to the preset."""
    values = _assigned(settings)
    method: dict[str, object] = {
        key: values[key] for key in ("preset", "server.strategy", "edge.strategy") if key in values
    }
    task: dict[str, object] = {key: values[key] for key in ("data.task", "model.source") if key in values}
    task = task | {"data.label": "label"} if settings.data.finds_anomalies else {}
    if settings.client.optimizer != resolve({"task": task}).client.optimizer:
        method["client.optimizer"] = settings.client.optimizer  # the preset depends on it
    implied = _assigned(resolve({"preset": method | task})) | dict.fromkeys(["data.source", *task])
    implied = {key: value for key, value in implied.items() if key not in settings.pinned}
    return method | {key: value for key, value in values.items() if key not in implied or implied[key] != value}


def schedule(settings: Settings, trial: Trial) -> dict[str, object]:
    """The rounds, and whatever else a run would adapt to this data."""
    settings = settings.with_topology(len(trial.edges), len(trial.devices))
    before, after = settings.flattened(), suited(settings, trial).flattened()
    return {key: value for key, value in after.items() if value != before[key] or key == "server.rounds"}
