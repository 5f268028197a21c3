"""What a comparison runs: its entries, and the settings of each."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from fedtier.common.config.conflicts import NoEpsilon, NoPublicRows, conflicts
from fedtier.common.config.loading import load_settings, resolve
from fedtier.common.config.presets import PRESETS, Layer, preset_for
from fedtier.common.config.settings import Privacy, Settings, dotted
from fedtier.common.errors import InputError
from fedtier.report.comparison.summaries import LOCAL, NO_PUBLIC, NON_PRIVATE, POOLED, PUBLIC, SOME_PUBLIC, TREES

MOST_SEEDS, MOST_EPSILONS = 100, 20
OWN = "config"  # the CONFIG as `simulate` would run it, where it departs from its preset
REFERENCES = (POOLED, TREES, PUBLIC, LOCAL)
OF_DEVICE_ROWS = (NO_PUBLIC, SOME_PUBLIC, POOLED, TREES, LOCAL)  # the entries that need the devices' rows
METHODS: dict[str, Layer] = {
    "fedavg": {"preset": "fedavg"},
    "fedavgm": {"preset": "fedavg", "server.momentum": 0.7},
    **{name: {"preset": name} for name in PRESETS},
}
# With the user's values for these, every entry would be partly the same method, and none what its name says.
METHOD_KEYS = {key for layer in PRESETS.values() for key in layer} | {
    "client.budget", "edge.strategy", "edge.options", "server.strategy", "server.options",
}  # fmt: skip
Overrides = Sequence[str] | Mapping[str, object]


def seed_problems(seeds: int) -> list[str]:
    return [] if 1 <= seeds <= MOST_SEEDS else [f"--seeds {seeds} is out of range. Give 1 to {MOST_SEEDS}."]


def epsilons_in(given: object) -> list[float]:
    """The values of ε, lowest first. `given` is a list of numbers, or text with commas between them."""
    parts = given if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    texts = [text for part in parts if part is not None for text in str(part).split(",")]
    try:
        found = sorted({Privacy(epsilon=float(text)).epsilon or 0.0 for text in texts})
    except ValueError:
        raise InputError(
            f"--epsilons {','.join(texts)!r:.200} is no list of ε. Give numbers from 0.001 to 1000, such as 1,3,8."
        ) from None
    if len(found) > MOST_EPSILONS:
        raise InputError(f"--epsilons has {len(found)} values. Give {MOST_EPSILONS} at most.")
    return found


def settings_to_compare(
    config: Path | None, overrides: Overrides, *, demo: bool = True, epsilons: Sequence[float] = ()
) -> Settings:
    """Load the settings as `simulate` does, with two exceptions.

    `data.public = 0` need not come with a preset that can do without, and `epsilons` can stand for `privacy.epsilon`.
    """
    try:
        return load_settings(config, overrides, demo=demo)
    except InputError as error:
        if all(isinstance(problem, NoPublicRows) for problem in error.problems):
            return load_settings(config, _with(overrides, "preset", "fedavg"), demo=demo)
        if not (epsilons and any(isinstance(problem, NoEpsilon) for problem in error.problems)):
            raise
    private = settings_to_compare(config, _with(overrides, "privacy.epsilon", epsilons[0]), demo=demo)
    return with_epsilon(private, None)


def _with(overrides: Overrides, key: str, value: object) -> Overrides:
    return {**overrides, key: value} if isinstance(overrides, Mapping) else [*overrides, f"{key}={value}"]


def with_method(settings: Settings, name: str) -> Settings:
    """The data, model, topology, schedule and attack of `settings`, under one of `METHODS` and with no privacy."""
    method = resolve({name: METHODS[name] | {"client.optimizer": settings.client.optimizer}})
    values = method.flattened()
    return without_privacy(settings).with_values({key: values[key] for key in ("preset", *METHOD_KEYS)}).with_given(())


def with_epsilon(settings: Settings, epsilon: float | None) -> Settings:
    """What loading the CONFIG with this ε would give: a preset leaves some of its steps out of a private run."""
    plain, given = Settings().flattened(), dotted(settings.model_dump(exclude_unset=True))
    usual, private = (preset_for(settings.preset, settings.client.optimizer, private=on) for on in (False, True))
    left_out = usual.keys() - private.keys()
    if bool(epsilon) == bool(settings.privacy.epsilon):
        changed = {}
    elif epsilon:
        changed = {key: plain[key] for key in left_out & settings.left_to_preset()}
    else:
        changed = {key: usual[key] for key in left_out if key not in given}
    return settings.with_values({**changed, "privacy.epsilon": epsilon})


def without_privacy(settings: Settings) -> Settings:
    return with_epsilon(settings, None).with_values({"privacy": Privacy()})


def as_simulated(settings: Settings) -> Settings:
    """The settings without the keys of `[privacy]` that were given only for `--epsilons`."""
    privacy = settings.privacy
    return settings if privacy.epsilon else settings.with_values({"privacy": Privacy(group=privacy.group)})


def own_entry(settings: Settings) -> str:
    """The entry that is the CONFIG as `simulate` would run it."""
    return OWN if departures(settings) else settings.preset


def non_private_entry(settings: Settings) -> str:
    """The entry that is the CONFIG without its privacy."""
    name = own_entry(without_privacy(settings))
    return NON_PRIVATE if name == OWN and settings.privacy.is_on else name


def private_entries(settings: Settings, epsilons: Sequence[float]) -> dict[str, Settings]:
    """The CONFIG under each ε."""
    return {f"epsilon-{value:.12g}": with_epsilon(settings, value) for value in epsilons}


def departures(settings: Settings) -> list[str]:
    """The keys in which the user's method differs from its preset, or keeps a run from adapting it."""
    preset = with_epsilon(with_method(settings, settings.preset), settings.privacy.epsilon)
    plain = preset.flattened() | {"privacy.epsilon": None}
    now = as_simulated(settings).flattened()
    return [key for key, value in now.items() if value != plain[key] or key in settings.pinned]


def federated(settings: Settings, epsilons: Sequence[float] = ()) -> dict[str, Settings]:
    methods = {name: with_method(settings, name) for name in METHODS}
    name, public = (SOME_PUBLIC, None) if settings.data.public == 0 else (NO_PUBLIC, 0)
    methods[name] = methods["default"].with_values({"data.public": public})
    if non_private_entry(settings) == NON_PRIVATE:
        methods[NON_PRIVATE] = without_privacy(settings)
    return (
        methods | ({OWN: as_simulated(settings)} if departures(settings) else {}) | private_entries(settings, epsilons)
    )


def needs_public(settings: Settings) -> bool:
    return any(isinstance(problem, NoPublicRows) for problem in conflicts(settings.with_values({"data.public": 0})))


def chosen(settings: Settings, only: Sequence[str], epsilons: Sequence[float] = ()) -> list[str]:
    """The entries' names in the table's order. Each of `only` is a name, or several with commas between.

    The entries for `epsilons` are always among them, with the two that they are held against.
    """
    known, private = [*federated(settings, epsilons), *REFERENCES], private_entries(settings, epsilons)
    wanted = [name.strip() for names in only for name in names.split(",")] or known
    if unknown := [repr(name) for name in wanted if name not in known]:
        raise InputError(f"--only: there is no entry {', '.join(unknown):.200}. Choose from {', '.join(known)}.")
    if problems := dict.fromkeys(f"--epsilons: {found}" for each in private.values() for found in _refusals(each)):
        raise InputError(*problems)
    wanted = [*wanted, *private, non_private_entry(settings), PUBLIC] if private else wanted
    return [name for name in known if name in wanted]


def _refusals(settings: Settings) -> list[str]:
    """Entries that lack only public rows are left out later, once the data is read."""
    return [problem for problem in conflicts(settings) if not isinstance(problem, NoPublicRows)]
