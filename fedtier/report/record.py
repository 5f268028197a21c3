"""All that a RUN's files say, at one moment."""

import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from fedtier.common.errors import InputError
from fedtier.common.privacy.guarantee import Guarantee
from fedtier.common.storage.details import DETAILS_FILE, Details, Metrics
from fedtier.common.storage.names import RUN_FILE
from fedtier.report.files import Ending, final_summary, read, reading
from fedtier.report.history import History
from fedtier.report.status import Health, examine


class _Made(msgspec.Struct):
    id: str
    settings: dict[str, Any]


@dataclass(frozen=True)
class RunFiles:
    name: str
    run: str  # its id
    settings: dict[str, Any]
    details: Details
    history: History
    health: Health | None  # None once the results are written: from then on the page stays as it is
    ending: Ending  # empty before the end
    damage: list[str]  # what the page cannot show

    @property
    def metrics(self) -> Metrics:
        """The metrics of the last round, or of the final model where the devices have scored it.

        The summary's can be under a threshold for alarms, which the baselines are not, and so do not compare with them.
        """
        if self.details.by_devices and not self.health:
            return self.ending.metrics
        return self.history.rounds[-1].metrics if self.history.rounds else {}

    @property
    def privacy(self) -> Guarantee | None:
        return self.ending.privacy or self.details.privacy


class Reader:
    def __init__(self, run: Path) -> None:
        with reading():
            made = read(run / RUN_FILE, _Made)
        if made is None:
            raise InputError(f"{run} is no RUN: it has no run.json. Give the --out of a server or simulation.")
        self._run, self._made = run, made
        self._history = History(run, tiered=bool(made.settings.get("topology.edges")))

    def now(self) -> RunFiles:
        run, history = self._run, self._history
        with reading():
            known = read(run / DETAILS_FILE, Details) or Details()
            ended = final_summary(run, known.rounds or 0)
            history.catch_up()
        return RunFiles(
            run.resolve().name,
            self._made.id,
            known.settings | self._made.settings,
            known,
            history,
            None if ended else examine(run, time.time()),
            ended or Ending(0),
            history.lines.damage(ended),
        )
