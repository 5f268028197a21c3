"""From a CONFIG file and `--set` arguments to checked settings, with every problem reported at once."""

import difflib
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from fedtier.common.config.conflicts import conflicts
from fedtier.common.config.importing import names_code
from fedtier.common.config.keys import KEYS, meaning, unknown_key
from fedtier.common.config.parsing import read_assignments, read_file
from fedtier.common.config.presets import DEMO, FOR_ANOMALIES, PRESETS, Layer, preset_for
from fedtier.common.config.settings import ADAMW_RATE, BUILT_IN, SECTIONS, Settings, dotted
from fedtier.common.errors import InputError

MAX_UNKNOWN_KEYS = 20  # named in one message
PATH_KEYS = ("data.source", "data.public", "data.test", "data.schema", "model.start")
# Of each pair only one can hold: a higher layer that sets one clears the other.
EITHER = [
    ("client.steps", "client.epochs"),
    ("client.steps", "client.most_steps"),
    ("data.dirichlet", "data.labels"),
    ("client.density", "client.budget"),
]


def load_settings(
    config: Path | None = None,
    overrides: Sequence[str] | Mapping[str, object] = (),
    *,
    demo: bool = True,
    check_paths: bool = True,
) -> Settings:
    """`overrides`, as KEY=VALUE strings or a mapping, beat the file, which beats the preset."""
    problems: list[str] = []
    layers = {str(config): read_file(config)} if config else {}
    if config and check_paths and not layers[str(config)]:
        problems.append(
            f"{config} holds no settings. If `fedtier init` was to write it, run that again and read its message. "
            'For the built-in sample, write data.source = "digits" in it.'
        )
    if isinstance(overrides, Mapping):
        layers["settings"] = dotted(dict(overrides))
    else:
        layers["--set"] = read_assignments(overrides, problems)
    if (
        demo
        and not config
        and not any({"data.source", "data.label", "data.loader"} & layer.keys() for layer in layers.values())
    ):
        layers = {"defaults": DEMO, **layers}
    folders = {str(config): config.parent} if config else {}
    return resolve(
        {place: _anchored(layer, folders.get(place, Path())) for place, layer in layers.items()},
        problems,
        check_paths=check_paths,
    )


def _anchored(layer: Layer, folder: Path) -> Layer:
    """A file's paths are relative to it, and those on the command line to the working folder."""
    given = {key: value for key, value in layer.items() if key in PATH_KEYS and isinstance(value, str | os.PathLike)}
    if given.get("data.source") in BUILT_IN:
        del given["data.source"]
    # Unlike Path's method, this leaves a name such as ~data.csv as it is.
    paths = {key: os.path.expanduser(value) for key, value in given.items()}  # noqa: PTH111
    return layer | {key: os.path.normpath(folder.absolute() / path) for key, path in paths.items()}


def _absent_paths(settings: Settings, places: Mapping[str, str]) -> Iterator[str]:
    paths = {f"data.{name}": path for name, path in settings.data.paths().items()} | {
        "model.start": settings.model.start,
        "data.schema": settings.data.schema,
    }
    if settings.data.has_own_files:
        paths.pop("data.source", None)  # it may be on the devices alone
    for key, path in paths.items():
        try:
            absent = path and not re.search(r"[*?[]", path) and not Path(path).exists()
        except OSError as error:
            yield f"{places[key]}: {key}: cannot read {path}: {error.strerror}. Correct the path, or get access to it."
            continue
        if path and absent:
            built_in = difflib.get_close_matches(Path(path).name, BUILT_IN) if key == "data.source" else []
            remedy = f"Did you mean {built_in[0]}?" if built_in else "Correct the path."
            if key in ("data.source", "data.public") and not built_in:
                remedy = "Correct the path. A server without the devices' rows needs no data.source."
            yield f"{places[key]}: {key}: there is no {path}. {remedy}"


def resolve(layers: Mapping[str, Layer], found: Sequence[str] = (), *, check_paths: bool = False) -> Settings:
    """Stack layers, lowest first and keyed by the place that a message should name, on their preset."""
    problems = list(found)
    given: Layer = {}
    places: dict[str, str] = {}
    for place, layer in layers.items():
        unknown = [key for key in layer if key not in KEYS]
        problems += [f"{place}: {unknown_key(key)}" for key in unknown[:MAX_UNKNOWN_KEYS]]
        if len(unknown) > MAX_UNKNOWN_KEYS:
            problems.append(f"{place}: {len(unknown) - MAX_UNKNOWN_KEYS:,} more keys are unknown. Remove them.")
        for pair in EITHER:
            if all(layer.get(key) is not None for key in pair):
                problems.append(f"{place}: {pair[0]} and {pair[1]} exclude each other. Remove one.")
            if any(key in layer for key in pair):
                given = {key: value for key, value in given.items() if key not in pair}
        given |= {key: value for key, value in layer.items() if key in KEYS}
        places |= dict.fromkeys(layer, place)

    preset = str(given.get("preset", "default"))
    if preset not in PRESETS:
        remedy = f"is unknown. Use one of {', '.join(PRESETS)}."
        if preset == "fedavgm":
            remedy = "is only an entry of `compare`. To run it, use preset fedavg with server.momentum = 0.7."
        problems.append(f"{places['preset']}: preset = {preset!r:.80} {remedy}")
    density = given.get("data.task") == "anomaly" and not names_code(str(given.get("model.source")))
    suiting = FOR_ANOMALIES if density and given.get("client.optimizer") != "sgd" else {}
    values = preset_for(preset, (suiting | given).get("client.optimizer"), private=bool(given.get("privacy.epsilon")))
    values |= _displaced(given) | suiting | given
    test = given.get("data.test")
    own_rows = given.keys() & {"data.source", "data.label", "data.loader", "data.classes", "data.schema"}
    if not own_rows and given.get("data.task") != "anomaly" and not isinstance(test, str) and test != 0:
        values["data.source"] = "digits"
    try:
        settings = validated(values)
    except ValidationError as error:
        wrong = _reasons_by_key(error)
        problems += [f"{places[key]}: {key} = {values[key]!r:.80} {reason}" for key, reason in wrong.items()]
        # What is left can still be checked for conflicts, so that one attempt shows everything.
        settings = validated({key: value for key, value in values.items() if key not in wrong})
    settings = settings.with_given(given)
    problems += conflicts(settings)
    problems += _absent_paths(settings, places) if check_paths else ()
    if given.get("edge.steps") and settings.server.strategy and settings.topology.edges == 0:
        problems.append("edge.steps has no effect beside server.strategy in a flat topology. Remove one.")
    if problems:
        raise InputError(*problems)
    return settings


def _displaced(given: Layer) -> Layer:
    """Values that switch off parts of the preset. A stock strategy replaces all the preset's steps on its tier."""
    layer: Layer = {f"{tier}.least": 0 for tier in ("client", "edge", "server") if f"{tier}.density" in given}
    if given.get("client.optimizer") == "adamw":
        layer["client.lr"] = ADAMW_RATE
    if given.get("server.strategy"):
        layer |= {
            "server.keep": "all",
            "server.momentum": 0.0,
            "server.screen": False,
            "server.nesterov": False,
            "server.averaging": False,
            "server.shrink": False,
            "server.best": False,
            "server.unlearn": False,
        }
    if given.get("edge.strategy"):
        layer |= {"edge.steps": 0, "edge.screen": False}
    return layer


def validated(values: Layer) -> Settings:
    tables: dict[str, Any] = {section: {} for section in SECTIONS}
    for key, value in values.items():
        section, _, name = key.rpartition(".")
        (tables[section] if section else tables)[name] = value
    return Settings.model_validate(tables)


def _reasons_by_key(error: ValidationError) -> dict[str, str]:
    reasons: dict[str, list[str]] = {}
    for item in error.errors():
        key = ".".join(map(str, item["loc"][: 2 if item["loc"][0] in SECTIONS else 1]))
        reason = item["msg"].removeprefix("Input should be ") if item["type"] != "string_pattern_mismatch" else ""
        reasons.setdefault(key, []).append(reason)
    return {
        key: f"is not valid{'; expected ' + ', or '.join(dict.fromkeys(found)) if any(found) else ''}. {meaning(key)}"
        for key, found in reasons.items()
    }
