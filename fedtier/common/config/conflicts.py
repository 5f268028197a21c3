"""Settings that are valid one by one but not together, and those that need public rows."""

from collections.abc import Iterator

from fedtier.common.config.durations import seconds_in
from fedtier.common.config.importing import names_code
from fedtier.common.config.presets import NEED_PUBLIC_ROWS
from fedtier.common.config.settings import BUILT_IN, Data, Settings

_OF_OWN_FILES = ("label", "device", "site", "group", "drop", "categories", "values", "classes", "schema", "image")
_OF_TIME = ("time", "window", "horizon")


class NoPublicRows(str):
    """The problem that a method needs public rows, and that the settings give it none."""


class NoEpsilon(str):
    """The problem that keys of `[privacy]` are set which have no effect without `privacy.epsilon`."""


def conflicts(settings: Settings) -> Iterator[str]:
    """A message for each conflict, with its remedy."""
    edges, devices = settings.topology.edges, settings.topology.devices
    if edges and devices and edges > devices:
        yield f"topology.edges = {edges} is above topology.devices = {devices}. Every edge needs a device."
    if settings.data.public == 0 and (users := public_users(without_public_rows(settings), needed=True)):
        yield NoPublicRows(
            f"data.public = 0, but {', '.join(users)} need public rows. Raise it, or use preset default without them."
        )
    if settings.server.strategy and settings.server.keep != "all":
        yield "server.keep has no effect beside server.strategy. Remove one."
    if settings.edge.strategy and edges == 0:
        yield "edge.strategy has no edge to run on in a flat topology. Use server.strategy, or set topology.edges."
    for name, tier in (("server", settings.server), ("edge", settings.edge)):
        if tier.options and not tier.strategy:
            yield f"{name}.options are the arguments of {name}.strategy, which is not set. Set it, or remove them."
    if settings.client.optimizer == "adamw" and settings.client.momentum:
        yield "client.momentum is SGD's, and has no effect under client.optimizer = 'adamw'. Remove it."
    if settings.client.source and settings.client.proximal:
        yield "client.proximal has no effect on your own clients, which train as they like. Remove it."
    if settings.client.personalise and settings.client.source:
        yield "client.personalise needs the devices' rows, which your own clients keep. Remove it."
    if settings.client.personalise and settings.client.holdout == 0:
        yield "client.personalise needs held-out rows to judge by. Raise client.holdout, or remove that setting."
    attack = settings.attack
    if attack.kind and settings.client.source:
        yield "attack.kind works on the devices' rows, which your own clients keep. Make some of those bad instead."
    if bool(attack.kind) != bool(attack.fraction or attack.edges) and not (
        attack.kind and attack.model_fields_set & {"fraction", "edges"}
    ):
        yield "attack.kind says what bad nodes do, and attack.fraction or attack.edges how many there are. Set both."
    if attack.jitter and attack.kind not in ("alie", "ipm"):
        yield "attack.jitter has an effect only under attack.kind = 'alie' or 'ipm'. Remove it."
    if attack.trigger != "corner" and attack.kind != "backdoor":
        yield "attack.trigger has an effect only under attack.kind = 'backdoor'. Remove it."
    if edges is not None and attack.edges > edges:
        yield f"attack.edges = {attack.edges} is above topology.edges = {edges}. Use fewer."
    data = settings.data
    if data.source in BUILT_IN:
        idle = [f"data.{key}" for key in (*_OF_OWN_FILES, *_OF_TIME, "loader") if getattr(data, key)]
        if idle := idle + ["data.test"] * (isinstance(data.test, float) and data.test > 0):
            yield f"{', '.join(idle)} cannot apply to the built-in {data.source}. Remove that, or set data.source."
    if data.schema and settings.model.start:
        yield "data.schema and model.start both give a schema. Remove one."
    if data.classes and data.task == "regression":
        yield 'data.classes has no effect under data.task = "regression". Remove one.'
    if data.group and data.loader:
        yield "data.group names a column, and data.loader gives none. Remove it, and give data.test as a path."
    yield from _time_conflicts(data)
    yield from _alarm_conflicts(settings)
    yield from _privacy_conflicts(settings)
    if data.image and data.image[0] not in (1, 3):
        yield f"data.image = {data.image} must begin with 1 channel for grey or 3 for colour."
    if settings.model.hidden is not None and names_code(settings.model.source):
        yield f"model.hidden has no effect on model.source = {settings.model.source!r}. Remove it."


def _alarm_conflicts(settings: Settings) -> Iterator[str]:
    data, model = settings.data, settings.model
    if (data.alarms or data.finds_anomalies) and settings.client.holdout == 0 and data.public == 0:
        yield "the threshold for alarms needs rows that are not trained on. Raise client.holdout or data.public."
    if not data.finds_anomalies:
        return
    idle = [f"data.{key}" for key in ("horizon", "shares", "labels", "dirichlet", "loader") if getattr(data, key)]
    idle += ["model.hidden"] * (model.hidden is not None) + ["model.source = 'cnn'"] * (model.source == "cnn")
    if idle := idle + [f"the built-in {data.source}"] * (data.source in BUILT_IN):
        yield f'{", ".join(idle)} cannot apply under data.task = "anomaly". Remove one or the other.'


def _privacy_conflicts(settings: Settings) -> Iterator[str]:
    privacy, client = settings.privacy, settings.client
    if not privacy.epsilon:
        idle = [
            f"privacy.{key}"
            for key in ("unit", "trust", "answers", "clip")
            if key in privacy.model_dump(exclude_defaults=True)
        ]
        if idle:
            yield NoEpsilon(
                f"{', '.join(idle)} would protect nothing without privacy.epsilon. Set that, or remove them."
            )
        return
    if client.source:
        yield (
            "privacy.epsilon clips each row's gradient, which your own clients do not show. "
            "Give the model, the rows and a fedtier.Task in their place."
        )
    if client.local:
        yield (
            "client.local would make each row's gradient depend on the device's other rows, which privacy.epsilon "
            "forbids. Use client.personalise instead."
        )
    if settings.data.group and settings.data.has_windows and privacy.unit == "row":
        yield 'privacy.epsilon cannot protect the windows of a data.group together. Set privacy.unit = "device".'


def _time_conflicts(data: Data) -> Iterator[str]:
    for key, span in (("window", data.window), ("horizon", data.horizon)):
        if isinstance(span, str):
            try:
                seconds_in(span)
            except ValueError as error:
                yield f"data.{key} = {span!r} is no duration: {error}."
    if data.loader and (named := [f"data.{key}" for key in _OF_TIME if getattr(data, key)]):
        yield f"{', '.join(named)} need the columns of a table, and data.loader gives none. Remove one."
    if data.has_windows and data.split == "rows":
        yield 'data.split = "rows" would put test rows inside the windows that are trained on. Remove it.'


def without_public_rows(settings: Settings) -> Settings:
    """`default` and `lean` do without the parts that need labelled public rows. What the user has asked for stays."""
    if settings.preset not in ("default", "lean"):
        return settings
    plain = Settings().flattened()
    return settings.adapted({key: plain[key] for key in NEED_PUBLIC_ROWS})


def public_users(settings: Settings, *, needed: bool = False) -> list[str]:
    """The settings in force that draw on labelled public rows or, if `needed`, that cannot do without them."""
    now, plain = settings.flattened(), Settings().flattened()
    screens = [] if needed else ["server.screen", *["edge.screen"] * (settings.topology.edges != 0)]
    return [key for key in (*NEED_PUBLIC_ROWS, *screens) if now[key] != plain[key]]
