"""What screening remembers from round to round."""

import math
from typing import Self

import msgspec

from fedtier.common.aggregation.thresholds import CHANCE, LATITUDE

MOST_REPUTATION = 12.0  # in standard errors, either way
RECOVERY = 0.1  # the most trust that an update gains, and the least that a sender has, so that it is still asked
STEEPNESS = 4  # a push that is always in the same direction does harm even with a few hundredths of the mean


class Scale(msgspec.Struct, frozen=True):
    """The size and the effect of a reference update, which other updates are measured against."""

    length: float = math.nan
    effect: float = math.nan
    buffers: tuple[float, ...] = ()  # how far it moved each
    round: int = 0  # of the server


class Reputations(msgspec.Struct):
    """A sender's reputation decides whether its updates are rejected, and its trust how much they count if not."""

    reputation: dict[str, float] = msgspec.field(default_factory=dict, name="standing")  # by sender
    length: float = 0.0  # of recent reference updates or, with no held rows, of the longest median update
    scale: Scale = Scale()  # of the last
    trust: dict[str, float] = msgspec.field(default_factory=dict)  # by sender, up to 1

    def copy(self) -> Self:
        return msgspec.structs.replace(self, reputation=dict(self.reputation), trust=dict(self.trust))

    def rescale(self, scale: Scale) -> None:
        """Held rows that happen to be easy must not bring learning to a halt, so the length falls only step by step."""
        self.scale = scale
        if math.isfinite(scale.length):
            self.length = max(scale.length, self.length / LATITUDE)

    def add(self, name: str, evidence: float) -> float:
        """One round says little once the model is good, but evidence adds up. The bounds let a sender change."""
        total = self.reputation.get(name, 0.0) + min(CHANCE, max(-CHANCE, evidence))
        self.reputation[name] = min(MOST_REPUTATION, max(-MOST_REPUTATION, total))
        return self.reputation[name]

    def share_after(self, name: str, ordinary: float) -> float:
        """The sender's share of the mean, after an update. `ordinary` rates that update from 0 to 1.

        Trust falls at once and returns slowly.
        """
        self.trust[name] = max(RECOVERY, min(ordinary, self.trust.get(name, 1.0) + RECOVERY))
        return self.trust[name] ** STEEPNESS

    def note_rejection(self, name: str) -> None:
        self.share_after(name, self.trust.get(name, 1.0) / LATITUDE)

    def note_failure(self, name: str) -> None:
        """Note an update that was malformed or failed its validation. Only a sender that has helped is excused."""
        self.note_rejection(name)
        if not has_helped(self.reputation.get(name, 0.0)):
            self.add(name, -CHANCE)


def has_helped(reputation: float) -> bool:
    return reputation >= CHANCE


def in_good_standing(reputation: float) -> bool:
    return reputation > -CHANCE
