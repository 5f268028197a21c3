"""What a comparison runs: its entries, and the settings of each."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from fedtier.common.config.loading import NoPublicRows, conflicts, load_settings, resolve
from fedtier.common.config.presets import PRESETS, Layer
from fedtier.common.config.settings import Settings
from fedtier.common.errors import InputError
from fedtier.report.comparison.summaries import NO_PUBLIC, SOME_PUBLIC

MOST_SEEDS = 100
OWN = "config"  # the CONFIG as `simulate` would run it, where it departs from its preset
REFERENCES = ("pooled", "trees", "public-only", "local-only")
METHODS: dict[str, Layer] = {
    "fedavg": {"preset": "fedavg"},
    "fedavgm": {"preset": "fedavg", "server.momentum": 0.7},
    **{name: {"preset": name} for name in PRESETS},
}
# With the user's values for these, every entry would be partly the same method, and none what its name says.
METHOD_KEYS = {key for layer in PRESETS.values() for key in layer} | {
    "client.budget", "edge.strategy", "edge.options", "server.strategy", "server.options",
}  # fmt: skip


def seed_problems(seeds: int) -> list[str]:
    return [] if 1 <= seeds <= MOST_SEEDS else [f"--seeds {seeds} is out of range. Give 1 to {MOST_SEEDS}."]


def settings_to_compare(
    config: Path | None, overrides: Sequence[str] | Mapping[str, object], *, demo: bool = True
) -> Settings:
    """As for `simulate`, except that `data.public = 0` need not come with a preset that can do without."""
    try:
        return load_settings(config, overrides, demo=demo)
    except InputError as error:
        if not all(isinstance(problem, NoPublicRows) for problem in error.problems):
            raise
        plain = {**overrides, "preset": "fedavg"} if isinstance(overrides, Mapping) else [*overrides, "preset=fedavg"]
        return load_settings(config, plain, demo=demo)


def with_method(settings: Settings, name: str) -> Settings:
    """The data, model, topology, schedule and attack of `settings`, under one of `METHODS`."""
    method = resolve({name: METHODS[name] | {"client.optimizer": settings.client.optimizer}})
    values, tiers = method.flattened(), {}
    for tier in ("client", "edge", "server"):
        own = {key.partition(".")[2]: values[key] for key in METHOD_KEYS if key.startswith(f"{tier}.")}
        tiers[tier] = getattr(settings, tier).model_copy(update=own)
    return settings.model_copy(update={"preset": method.preset, **tiers})


def departures(settings: Settings) -> list[str]:
    """The keys in which the user's method differs from its preset."""
    plain = with_method(settings, settings.preset).flattened()
    return [key for key, value in settings.flattened().items() if value != plain[key]]


def federated(settings: Settings) -> dict[str, Settings]:
    methods = {name: with_method(settings, name) for name in METHODS}
    name, public = (SOME_PUBLIC, None) if settings.data.public == 0 else (NO_PUBLIC, 0)
    methods[name] = with_data(methods["default"], public=public)
    return methods | ({OWN: settings} if departures(settings) else {})


def with_data(settings: Settings, **values: object) -> Settings:
    return settings.model_copy(update={"data": settings.data.model_copy(update=values)})


def needs_public(settings: Settings) -> bool:
    return any(isinstance(problem, NoPublicRows) for problem in conflicts(with_data(settings, public=0)))


def chosen(settings: Settings, only: Sequence[str]) -> list[str]:
    """The entries' names in the table's order. Each of `only` is a name, or several with commas between."""
    known = [*federated(settings), *REFERENCES]
    wanted = [name.strip() for names in only for name in names.split(",")] or known
    if unknown := [repr(name) for name in wanted if name not in known]:
        raise InputError(f"--only: there is no entry {', '.join(unknown):.200}. Choose from {', '.join(known)}.")
    return [name for name in known if name in wanted]
