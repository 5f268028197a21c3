"""What screening remembers from round to round."""

import math
from typing import Self

import msgspec

MOST_EVIDENCE = 4.0  # in standard errors, of one update
MOST_REPUTATION = 12.0
LEAST_TRUST = 0.05  # so that a sender is still asked now and then, and can recover
RECOVERY = 1.25  # the most by which trust grows with an update


class Scale(msgspec.Struct, frozen=True):
    """What a reference update did."""

    length: float = math.nan
    effect: float = math.nan
    buffers: tuple[float, ...] = ()  # how far it moved each
    round: int = 0  # of the server


class Reputations(msgspec.Struct):
    """A sender's reputation decides whether its updates are rejected, and its trust how much they count if not."""

    reputation: dict[str, float] = msgspec.field(default_factory=dict, name="standing")  # by sender
    length: float = 0.0  # of recent reference updates
    scale: Scale = Scale()  # of the last
    trust: dict[str, float] = msgspec.field(default_factory=dict)  # by sender, up to 1

    def copy(self) -> Self:
        return msgspec.structs.replace(self, reputation=dict(self.reputation), trust=dict(self.trust))

    def share_after(self, name: str, ordinary: float) -> float:
        """The sender's share of the mean, after an update that was so `ordinary`, from 0 to 1.

        Trust falls at once and returns slowly. The share falls steeply with it, because a push that is always in the
        same direction does harm even with a few hundredths of the mean.
        """
        self.trust[name] = max(LEAST_TRUST, min(ordinary, RECOVERY * self.trust.get(name, 1.0)))
        return self.trust[name] ** 4

    def note_rejection(self, name: str) -> None:
        self.share_after(name, self.trust.get(name, 1.0) / 2)

    def note_failure(self, name: str) -> None:
        """Its update was malformed, or failed its own validation. Only a sender that has clearly helped is excused."""
        self.note_rejection(name)
        if (reputation := self.reputation.get(name, 0.0)) < MOST_EVIDENCE:
            self.reputation[name] = max(-MOST_REPUTATION, reputation - MOST_EVIDENCE)
