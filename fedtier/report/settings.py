"""The part of a run's page that lists its settings."""

import json

from fedtier.common.config.loading import PATH_KEYS
from fedtier.report.html.markup import Content, card, tag
from fedtier.report.record import RunFiles

LONGEST = 300  # characters of a value


def settings_card(record: RunFiles) -> Content:
    settings = record.settings | ({"data.source": "datasets from Python"} if record.details.from_python else {})
    idle = {
        "edge": settings.get("topology.edges") == 0,
        "attack": not settings.get("attack.kind"),
        "privacy": settings.get("privacy.epsilon") is None and settings.get("privacy.group") == 1,
    }
    sections: dict[str, list[Content]] = {name: [] for name in ("run", "data", "model", "topology")}
    for key, value in settings.items():
        section, _, name = key.rpartition(".")
        if value not in (None, [], {}) and not idle.get(section):
            row = tag("div", tag("dt", name), tag("dd", _shown(key, value)))
            sections.setdefault(section or "run", []).append(row)
    groups = (tag("div", tag("h3", name), tag("dl", *rows)) for name, rows in sections.items() if rows)
    note = "Unset keys are left out, and a run does not keep the paths of your files."
    return card("Settings", tag("div", *groups, class_="settings"), note=note, key="settings")


def _shown(key: str, value: object) -> str:
    if value == "":
        return "your files" if key in PATH_KEYS else "none"  # run.json keeps no path
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return text if len(text) <= LONGEST else f"{text[:LONGEST]}…"
