"""What a deployed node counts of its own work, for its metrics and its log."""

import logging
import time
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from fedtier.common.aggregation.verdicts import Verdict
from fedtier.common.storage.status import Role

if TYPE_CHECKING:
    from fedtier.link.grpc.client import LinkClient
    from fedtier.link.membership.roster import Roster

rounds_log = logging.getLogger("fedtier.rounds")  # a line for each round


@dataclass
class Vitals:
    """Written by the main thread, and read by any. Counts begin with the process; a server's, with its run."""

    name: str
    role: Role
    link: "LinkClient | None" = None
    roster: "Roster | None" = None
    state: Callable[[], str] | None = None  # a server's
    rounds: int | None = None  # planned; only a server knows
    withheld: bool = False  # a server's model
    round: int = 0  # the last server round that this node has done its part of
    timed: int = 0  # how many rounds `seconds` is the sum of
    seconds: float = 0.0
    last_seconds: float = 0.0
    last_success: float = 0.0  # in seconds since 1970
    quality: Mapping[str, float] = field(default_factory=dict)
    device_quality: Mapping[str, Mapping[str, float]] = field(default_factory=dict)  # by model and metric
    train_loss: float | None = None
    run_bytes: Mapping[str, int] = field(default_factory=dict)  # by link, as in summary.json
    verdicts: dict[str, Mapping[str, int]] = field(default_factory=dict)  # on "device" and "edge", by kind
    replies: Mapping[str, int] = field(default_factory=dict)  # to its parent, by kind

    def round_done(self, run: str, number: int, seconds: float, **fields: Any) -> None:
        self.round, self.last_seconds, self.last_success = number, seconds, time.time()
        self.timed, self.seconds = self.timed + 1, self.seconds + seconds
        fields |= {"run": run, "round": number, "seconds": round(seconds, 6)}
        rounds_log.info("round %d is done", number, extra=fields)

    def replied(self, kind: str) -> None:
        self.replies = Counter(self.replies) + Counter([kind])

    def judged(self, verdicts: Iterable[Verdict]) -> Mapping[str, int]:
        """Add an edge's verdicts on its devices to the totals. Returns the counts of these verdicts, by kind."""
        kinds = Counter[str](verdict.verdict for verdict in verdicts)
        self.verdicts["device"] = Counter(self.verdicts.get("device", {})) + kinds
        return kinds
