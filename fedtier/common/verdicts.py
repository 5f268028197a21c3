"""What became of each request, and what it cost."""

from typing import Annotated, Literal

import msgspec

Name = Annotated[str, msgspec.Meta(max_length=256)]
Reason = Annotated[str, msgspec.Meta(max_length=1000)]
Natural = Annotated[int, msgspec.Meta(ge=0, le=2**53)]

Kind = Literal[
    "kept",  # the update went into the mean
    "rejected",  # it was well formed, but the aggregator's rule left it out
    "malformed",  # it was dropped before any arithmetic
    "abstained",  # the node sent none, and said why
    "failed",  # the node could not do the work
    "missing",  # it did not answer in time
]
OUTRANKED = "others have a lower loss"  # the one reason for a rejection that finds no fault


class Verdict(msgspec.Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    node: Name
    verdict: Kind
    reason: Reason = ""
    loss: float | None = None
    edge: Name = ""  # who judged, if not the server
    edge_round: Natural = 0
    bytes_up: Natural = 0
    bytes_down: Natural = 0
