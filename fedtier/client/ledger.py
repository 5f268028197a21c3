"""Tracks the privacy budget that a device has spent, and enforces the limit in its own CONFIG."""

import logging
import math
from dataclasses import dataclass
from pathlib import Path

import msgspec

from fedtier.common.aggregation.verdicts import BUDGET_SPENT
from fedtier.common.config.settings import Data, Settings
from fedtier.common.errors import InputError, MalformedError, UnfitError
from fedtier.common.privacy.accounting import budget, cost_of_answer, epsilon_of
from fedtier.common.protocol.messages import Draw, pack, unpack
from fedtier.common.protocol.run_setup import RunSetup
from fedtier.common.storage.files import as_json, write_atomically
from fedtier.common.storage.store import ChildKey, Store
from fedtier.common.task.schema import Timing
from fedtier.data.timing import Pace, timing_of

log = logging.getLogger(__name__)
LEDGER_FILE = "privacy.json"
FORMAT = 1
KEPT_PRIVATE = "under [privacy] it tells nothing of its rows but its updates"
RUN_SPENT, OWN_SPENT = f"for this run, {BUDGET_SPENT}", f"under its own CONFIG, {BUDGET_SPENT}"
_SLACK = 1 + 1e-9  # for rounding in a sum of costs


class _Spent(msgspec.Struct):
    format: int
    cost: float  # of all its answers in all runs, as the accounting counts it


@dataclass
class Ledger:
    """Only a deployed device has its `own` settings, and a `file` that outlasts runs and checkpoints."""

    store: Store
    own: Settings | None = None
    file: Path | None = None

    def __post_init__(self) -> None:
        self._cost, self._admitted = _cost_in(self.file) if self.file else 0.0, False

    def admit(self, setup: RunSetup) -> None:
        """Raises UnfitError if the run is looser than the device's own limit."""
        if self._admitted:
            return
        _check_sound(setup)
        if self.own and (demands := _demands(self.own, setup)):
            raise UnfitError(f"its own CONFIG keeps it out of this run, which would need {' and '.join(demands)}.")
        if self.own and not self.own.privacy.is_on:
            log.info("this device's CONFIG has no [privacy], so it trusts its parent's settings")
        self._admitted = True

    def charge(self, setup: RunSetup, draw: Draw | None) -> str | None:
        """Charge for one answer before it is computed. If the budget does not allow it, return the reason."""
        privacy, own = setup.settings.privacy, self.own and self.own.privacy
        # An edge's own parent may have told it other settings.
        if privacy.trust == "parent" and not (draw and math.isclose(draw.cost, cost_of_answer(privacy), rel_tol=1e-6)):
            raise MalformedError("its parent would not add the noise that the run's settings ask for")
        answers, cost = unpack(self.store.get(ChildKey.ANSWERS) or pack(0), int), self._cost + cost_of_answer(privacy)
        if answers >= (privacy.answers or 0):
            return RUN_SPENT
        if own and own.epsilon and cost > budget(own.epsilon, own.delta) * _SLACK:
            log.warning(
                "this device has spent ε = %.3g of the %.3g that its CONFIG allows, so it no longer answers",
                epsilon_of(self._cost, own.delta),
                own.epsilon,
            )
            return OWN_SPENT
        if self.file:  # written first, so that a crash can only charge too much
            write_atomically(self.file, as_json(_Spent(FORMAT, cost)))
        self._cost = cost
        self.store.put(ChildKey.ANSWERS, pack(answers + 1))  # committed with the reply
        return None


def _cost_in(file: Path) -> float:
    if not file.exists():
        return 0.0
    try:
        spent = msgspec.json.decode(file.read_bytes(), type=_Spent)
    except (OSError, ValueError, msgspec.DecodeError):
        spent = None
    if spent and spent.format > FORMAT:
        raise InputError(f"{file} has format {spent.format}, and this release reads {FORMAT}. Upgrade fedtier.")
    if not spent or spent.cost < 0:
        raise InputError(f"{file} is damaged, so the device cannot tell how much privacy it has spent. Restore it.")
    return spent.cost


def _demands(own: Settings, setup: RunSetup) -> list[str]:
    """List the settings that the run would need in order to meet the device's own limit."""
    limit, run, data = own.privacy, setup.settings.privacy, setup.settings.data
    demands = [f"privacy.group of {limit.group} or more"] * (run.group < limit.group)
    if not limit.epsilon:
        return demands
    if not run.epsilon:
        return ["privacy.epsilon", *demands]
    if limit.trust == "nobody":
        demands += ['privacy.trust = "nobody"'] * (run.trust != "nobody")
        demands += ["privacy.group = 1, as a group shares the noise"] * (limit.group == 1 < run.group)
    if run.unit == "device":
        return demands
    demands += ['privacy.unit = "device"'] * (limit.unit == "device")
    demands += [f"data.group = {own.data.group!r}"] * bool(own.data.group and own.data.group != data.group)
    if (timing := setup.model.spec.schema.timing) and timing.lags and not _is_within(timing, own.data):
        demands.append("the data.window and data.horizon of that CONFIG")
    return demands


def _is_within(timing: Timing, own: Data) -> bool:
    """Whether the run's windows are no longer than the device allows. Longer ones protect a row less."""
    allowed = timing_of(own.model_copy(update={"time": own.time or "time"}), Pace(timing.step))
    return bool(allowed and allowed.lags and allowed.timed == timing.timed and max(timing.lags) <= allowed.lags[0])


def _check_sound(setup: RunSetup) -> None:
    """Refuse a set-up under which the bound on one unit's influence would not hold."""
    privacy, spec = setup.settings.privacy, setup.model.spec
    weighable = len(spec.shares) in (0, len(spec.classes)) and all(1e-12 <= share <= 1e12 for share in spec.shares)
    if privacy.epsilon and not (privacy.answers and privacy.clip and spec.rows_apart and weighable):
        raise MalformedError("the set-up does not suit privacy.epsilon")
