"""What screening remembers from round to round."""

import math

import msgspec


class Scale(msgspec.Struct, frozen=True):
    """What a reference update did."""

    length: float = math.nan
    effect: float = math.nan
    buffers: tuple[float, ...] = ()  # how far it moved each
    round: int = 0  # of the server


class Reputations(msgspec.Struct):
    reputation: dict[str, float] = msgspec.field(default_factory=dict, name="standing")  # by sender
    length: float = 0.0  # of recent reference updates
    scale: Scale = Scale()  # of the last
