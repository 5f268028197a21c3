"""What makes two starts the same run: its settings, and the fingerprints of its rows and its model."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fedtier.common.config.settings import FREE_KEYS, Settings
from fedtier.common.storage.names import RUN_FILE
from fedtier.server.plan import Plan


def identity(plan: Plan) -> dict[str, Any]:
    settings = {key: value for key, value in plan.settings.without_paths().flattened().items() if key not in FREE_KEYS}
    return {"settings": settings, "fingerprints": plan.fingerprints}


def differences_from(settings: Mapping[str, object], fingerprints: Mapping[str, object], plan: Plan) -> dict[str, str]:
    """How `plan` differs from the run that was made with these settings and fingerprints, by the key that differs."""
    now = identity(plan)["settings"]
    # A setting that the stored run lacks counts as its default, except these four, for which the fingerprints decide.
    free = {key: now[key] for key in now.keys() & {"data.redact", "data.integers", "data.group", "data.time"}}
    then = Settings().flattened() | free | dict(settings)
    changed = {key: f"{key} was {then[key]!r} and is {value!r}" for key, value in now.items() if then[key] != value}
    return changed or {k: f"the {k} differ" for k in plan.fingerprints if not plan.matches(k, fingerprints.get(k))}


def holds(run: Path, plan: Plan) -> bool:
    """Whether that folder has the same run, perhaps from an earlier release."""
    try:
        made = json.loads((run / RUN_FILE).read_bytes())
        return not differences_from(made["settings"], made["fingerprints"], plan)
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        return False
