"""The settings under which a RUN that release 0.1 began can go on."""

import json
from contextlib import suppress
from pathlib import Path

from pydantic import ValidationError

from fedtier.common.config.loading import validated
from fedtier.common.config.presets import BOLD_RATE, CHANGED_SINCE_RELEASE, PRESETS
from fedtier.common.config.settings import Settings
from fedtier.common.storage.names import RUN_FILE


def resuming(settings: Settings, run: Path | None) -> Settings:
    """The settings for resuming `run`. A RUN of release 0.1 keeps its schema, and its preset as it was then."""
    if run is None:
        return settings
    try:
        stored = json.loads((run / RUN_FILE).read_bytes())["settings"]
        if stored.keys() & {"data.redact"}:
            return settings
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        return settings  # the RUN is new, or whoever opens it will name the damage
    plain, now = Settings().flattened(), settings.flattened()
    then, preset = plain | stored, plain | PRESETS[settings.preset]
    same = [key for key in CHANGED_SINCE_RELEASE if settings.preset in ("default", "lean") and now[key] == preset[key]]
    released = {key: then[key] for key in same if then["preset"] == settings.preset and key not in settings.pinned}
    with suppress(ValidationError):  # whoever opens the RUN will name the value that differs
        validated(released)
        settings = settings.with_values(released)
    if then["client.lr"] == BOLD_RATE and "lr" not in settings.client.model_fields_set:
        settings = settings.with_values({"client.lr": BOLD_RATE})
    return as_released(settings)


def as_released(settings: Settings) -> Settings:
    return settings.with_values({"data": settings.data.as_released()})
