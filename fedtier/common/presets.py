"""Named combinations of settings. A preset sets the method, never the topology."""

Layer = dict[str, object]

_SPARSE: Layer = {"client.l1": 1e-4}
_EQUAL: Layer = {"edge.weighting": "equal", "server.weighting": "equal"}
_HIERARCHICAL: Layer = _EQUAL | {"edge.steps": 5}
_GREEDY: Layer = _EQUAL | {"client.sample": 200, "server.keep": "half"}
_PUBLISHED = _SPARSE | _HIERARCHICAL | _GREEDY

PRESETS: dict[str, Layer] = {
    "fedavg": {},
    "sparse": _SPARSE,
    "hierarchical": _HIERARCHICAL,
    "greedy": _GREEDY,
    "published": _PUBLISHED,
    "default": _PUBLISHED | {"server.keep": "auto", "server.momentum": 0.7},
}

# What `fedtier simulate` trains on when it is given no CONFIG.
DEMO: Layer = {"data.source": "digits", "data.dirichlet": 0.3}
