"""Named combinations of settings. A preset sets the method, never the topology."""

Layer = dict[str, object]

_SPARSE: Layer = {"client.l1": 1e-4}
_EQUAL: Layer = {"edge.weighting": "equal", "server.weighting": "equal"}
_HIERARCHICAL: Layer = _EQUAL | {"edge.steps": 5}
_GREEDY: Layer = _EQUAL | {"client.sample": 200, "server.keep": "half"}
_PUBLISHED = _SPARSE | _HIERARCHICAL | _GREEDY
_DEFAULT: Layer = {
    **_HIERARCHICAL,
    **_GREEDY,
    "edge.weighting": "bounded",
    "server.weighting": "bounded",
    "client.mix": 0.05,
    "server.shrink": True,
    "client.calibrate": True,
    "edge.screen": True,
    "edge.gain": 2.0,
    "server.screen": True,
    "server.keep": "harmless",
    "server.reweight": True,
    "client.whiten": True,
    "server.momentum": 0.7,
    "server.nesterov": True,
    "server.averaging": True,
    "server.best": True,
    "server.unlearn": True,
    "server.quick_sample": "auto",
}


def _sending(tier: str, density: float, bits: int, least: int) -> Layer:
    return {f"{tier}.density": density, f"{tier}.bits": bits, f"{tier}.least": least}


PRESETS: dict[str, Layer] = {
    "fedavg": {},
    "sparse": _SPARSE,
    "hierarchical": _HIERARCHICAL,
    "greedy": _GREEDY,
    "published": _PUBLISHED,
    "default": _DEFAULT
    | _sending("client", 0.025, 2, 4000)
    | _sending("edge", 0.4, 3, 8000)
    | _sending("server", 0.16, 2, 8000),
    "lean": _DEFAULT
    | _sending("client", 0.002, 2, 2500)
    | _sending("edge", 0.25, 2, 8000)
    | _sending("server", 0.06, 2, 8000),
}

NEED_PUBLIC_ROWS = ("client.sample", "edge.steps", "server.keep", "server.shrink", "server.best", "server.unlearn")

CHANGED_SINCE_RELEASE = (
    "client.mix", "client.whiten", "server.keep", "server.reweight", "server.shrink", "server.unlearn",
    "server.best", "server.weighting", "edge.weighting", "client.l1", "server.quick_sample",
)  # fmt: skip
BOLD_RATE = 0.15  # for large tables. Release 0.1 chose it for those with rare classes too

# Adam moves all weights by about as much, so there are no few largest changes to send. Fewer bits still serve.
_UNDER_ADAM = _sending("client", 0.5, 3, 4000) | _sending("edge", 1.0, 4, 8000) | _sending("server", 1.0, 4, 8000)


# The spreads of the built-in model for anomalies differ a hundredfold, so that no one rate of SGD would suit it.
FOR_ANOMALIES: Layer = {"client.optimizer": "adamw", "client.lr": 0.02, "client.batch": 128}


# A private run starts from a model that has learnt the public rows, so they can no longer tell a good step from none.
# Noise also makes updates look as if they had cancelled out.
_NOT_WITH_NOISE = ("edge.steps", "edge.gain", "server.keep", "server.shrink", "server.best", "server.unlearn")


def preset_for(name: str, optimizer: object, *, private: bool = False) -> Layer:
    layer = PRESETS.get(name, {}) | (_UNDER_ADAM if name == "default" and optimizer == "adamw" else {})
    left_out = _NOT_WITH_NOISE if private and name in ("default", "lean") else ()
    return {key: value for key, value in layer.items() if key not in left_out}


# What `fedtier simulate` trains on when it is given no CONFIG.
DEMO: Layer = {"data.source": "digits", "data.dirichlet": 0.3}
