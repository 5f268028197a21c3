"""Everything that the server needs for a run, checked before a file is written."""

import hashlib
import logging
from dataclasses import dataclass
from pathlib import Path

import torch

from fedtier.common.architectures import Factory, build, own_factory
from fedtier.common.briefing import digest_of
from fedtier.common.config import conflicts, public_users
from fedtier.common.errors import InputError
from fedtier.common.examples import Examples, Pools, Task
from fedtier.common.model import Model
from fedtier.common.settings import Settings
from fedtier.data.trial import Trial, load_trial
from fedtier.link.stock import stock_strategy

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Plan:
    settings: Settings  # with the topology filled in
    model: Model
    pools: Pools
    test: Examples
    fingerprints: dict[str, str]  # by what they are of: a resumed run must have the same


def fingerprint(*parts: Examples) -> str:
    return digest_of({f"{i}{k}": t for i, part in enumerate(parts) for k, t in vars(part).items()}).hex()[:16]


def load_plan(settings: Settings, folder: Path) -> Plan:
    """`folder` is the CONFIG's, to which its paths are relative."""
    own = own_factory(settings.model, folder)
    return plan_for(settings, load_trial(settings), own)


def plan_for(settings: Settings, trial: Trial, own: Factory | None) -> Plan:
    settings, pools = settings.with_topology(len(trial.edges), len(trial.devices)), trial.pools
    model = Model(
        build(settings.model, trial.task, settings.seed, own), trial.task, settings.client.train, settings.seed
    )
    if problems := list(conflicts(settings)):  # again, now that the data has had its say on the topology
        raise InputError(*problems)
    for name, tier in (("server", settings.server), ("edge", settings.edge)):
        if tier.strategy:
            stock_strategy(name, tier)
    if users := public_users(settings):
        if not all(map(len, vars(pools).values())):
            raise InputError(f"{', '.join(users)} need 4 public rows or more. Give public data, or use preset fedavg.")
        _warn_of_scarce_classes(pools, model.task)
    fingerprints = {
        "public rows": fingerprint(*vars(pools).values()),
        "test rows": fingerprint(trial.test),
        "devices' rows": fingerprint(*trial.devices.values()),
        "model's layers": hashlib.sha256(model.structure().encode()).hexdigest()[:16],
        "initial weights": digest_of(model.state_dict(model.initial)).hex()[:16],
    }
    return Plan(settings, model, pools, trial.test, fingerprints)


def _warn_of_scarce_classes(pools: Pools, task: Task) -> None:
    if not task.classes:
        return
    counts = torch.bincount(torch.cat([pool.y for pool in vars(pools).values()]), minlength=len(task.classes)).tolist()
    enough = max(4, max(counts) - 1)
    if scarce := [f"{name} ({count})" for name, count in zip(task.classes, counts, strict=True) if count < enough]:
        log.warning(
            "too few public rows for balanced samples, so these classes give what they have: %.500s", ", ".join(scarce)
        )
