"""Settings written out as a commented CONFIG."""

import json
import textwrap
from collections.abc import Mapping, Sequence

from fedtier.common.config.loading import KEYS, meaning, resolve
from fedtier.common.config.settings import SECTIONS, Settings
from fedtier.common.text import printable
from fedtier.data.schedule import suited
from fedtier.data.trial import Trial

WIDTH = 118


def toml(value: object) -> str:
    if isinstance(value, dict):
        return "{ " + ", ".join(f"{toml(name)} = {toml(inner)}" for name, inner in value.items()) + " }"
    # JSON's strings, numbers and lists are TOML's too, but for this one character.
    return json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")


def _comment(text: str) -> list[str]:
    """A line end would turn the rest into settings."""
    return [
        f"# {line}" for line in textwrap.wrap(printable(text), WIDTH, break_on_hyphens=False, break_long_words=False)
    ]


def config_text(heading: Sequence[str], values: Mapping[str, object], remarks: Mapping[str, Sequence[str]]) -> str:
    """`values` and `remarks` are by dotted key. A key with no remarks gets its meaning."""
    lines = [line for text in heading for line in _comment(text)]
    for section in ("", *SECTIONS):
        keys = [key for key in KEYS if key.rpartition(".")[0] == section and values.get(key) is not None]
        if keys:
            lines += ["", f"[{section}]"] if section else [""]
        for key in keys:
            texts = remarks.get(key) or [meaning(key).partition(" Unset: ")[0]]  # here it is set
            lines += [line for text in texts for line in _comment(text)]
            lines.append(f"{key.rpartition('.')[2]} = {toml(values[key])}")
    return "\n".join(lines) + "\n"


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
    implied = _assigned(resolve({"preset": method})) | {"data.source": None}
    return method | {key: value for key, value in values.items() if key not in implied or implied[key] != value}


def schedule(settings: Settings, trial: Trial) -> dict[str, object]:
    """The rounds, and whatever else a run would adapt to this data."""
    settings = settings.with_topology(len(trial.edges), len(trial.devices))
    before, after = settings.flattened(), suited(settings, trial).flattened()
    return {key: value for key, value in after.items() if value != before[key] or key == "server.rounds"}
