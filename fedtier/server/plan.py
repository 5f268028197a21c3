"""Everything that the server needs for a run, checked before a file is written."""

import hashlib
import logging
from dataclasses import dataclass
from pathlib import Path

import msgspec
import torch

from fedtier.common.compression.top_k import Rate, most_bytes
from fedtier.common.config.loading import conflicts, public_users
from fedtier.common.config.settings import Architecture, Settings
from fedtier.common.errors import InputError
from fedtier.common.model.architectures import Factory, build, own_factory
from fedtier.common.model.model import Model
from fedtier.common.model.saved import Code, Saved, code_of, load_saved
from fedtier.common.protocol.run_setup import digest_of
from fedtier.common.runtime.threads import one_thread_per_operation
from fedtier.common.task.examples import Examples, Pools, TaskSpec
from fedtier.data.schedule import suited
from fedtier.data.trial import Trial, load_trial
from fedtier.link.flower.stock import stock_strategy
from fedtier.report.files import read

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Plan:
    settings: Settings  # with the topology filled in
    model: Model
    pools: Pools
    test: Examples
    fingerprints: dict[str, str]  # by what they are of: a resumed run must have the same
    code: Code | None
    backdoor: Examples | None = None  # test rows with a simulated attacker's trigger, labelled as it wants them


def fingerprint(*parts: Examples) -> str:
    return digest_of({f"{i}{k}": t for i, part in enumerate(parts) for k, t in vars(part).items()}).hex()[:16]


@dataclass(frozen=True)
class Origin:
    """Where a run's model comes from."""

    architecture: Architecture
    own: Factory | None = None
    code: Code | None = None
    start: Saved | None = None

    def trial(self, settings: Settings, *, devices: bool = True) -> Trial:
        with one_thread_per_operation():  # each device's copy is small, and threads would spin between them
            return load_trial(settings, self.start.spec if self.start else None, devices=devices)


def origin_of(settings: Settings, folder: Path) -> Origin:
    """`folder` is the CONFIG's, where the user's module is looked for."""
    architecture, start = settings.model, None
    if architecture.start:
        start = load_saved(Path(architecture.start))
        if not architecture.model_fields_set & {"source", "hidden"}:
            code = start.code()
            if ":" in start.architecture.source and not code:
                raise InputError(f"model.start: {start.run} holds a model of your own. Set model.source to its code.")
            source, folder = (code.source, Path(code.folder)) if code else (start.architecture.source, folder)
            architecture = architecture.model_copy(update={"source": source, "hidden": start.architecture.hidden})
    return Origin(architecture, own_factory(architecture, folder), code_of(architecture, folder), start)


class _Ending(msgspec.Struct):
    withheld: str = ""


def load_plan(settings: Settings, folder: Path) -> Plan:
    """For a deployed server, which has no use for the devices' rows if it knows how many devices there are."""
    if settings.attack.kind:
        raise InputError("attack.kind is for simulations. Remove [attack] to deploy.")
    origin = origin_of(settings, folder)
    if origin.start and (ending := read(origin.start.run / "summary.json", _Ending)) and ending.withheld:
        # The new model would only have to match the withheld one, and so would carry its faults to the devices.
        raise InputError(
            f"model.start: the model of {origin.start.run} was withheld, as its summary.json says. "
            "Start from a RUN whose model was delivered, or raise server.rounds to train that one further."
        )
    if settings.data.has_own_files and not settings.topology.devices and not settings.data.source:
        raise InputError("topology.devices is not set, and the server's files do not tell. Set it, and topology.edges.")
    return plan_for(settings, origin.trial(settings, devices=not settings.topology.devices), origin)


def plan_for(settings: Settings, trial: Trial, origin: Origin) -> Plan:
    topology, pools = settings.topology, trial.pools
    size = (len(trial.edges), len(trial.devices)) if trial.devices else (topology.edges or 0, topology.devices or 1)
    settings = suited(settings.with_topology(*size).model_copy(update={"model": origin.architecture}), trial)
    module = build(settings.model, trial.spec, settings.seed, origin.own)
    model = Model(
        origin.start.fill(module) if origin.start else module, trial.spec, settings.client.train, settings.seed
    )
    if problems := list(conflicts(settings)):  # again, now that the data has had its say on the topology
        raise InputError(*problems)
    for name, tier in (("server", settings.server), ("edge", settings.edge)):
        if tier.strategy:
            stock_strategy(name, tier)
    if budget := settings.client.budget:
        least = most_bytes(Rate(1, settings.client.bits, 0), model.layout)
        if budget < least:
            raise InputError(
                f"client.budget = {budget} leaves no room for an update. This model needs {least} or more."
            )
    if users := public_users(settings):
        if not all(map(len, pools.parts)):
            raise InputError(f"{', '.join(users)} need 4 public rows or more. Give public data, or use preset fedavg.")
        _warn_of_scarce_classes(pools, model.spec)
    fingerprints = {
        "public rows": fingerprint(*pools.parts),
        "test rows": fingerprint(trial.test),
        "devices' rows": fingerprint(*trial.devices.values()),
        "model's layers": hashlib.sha256(model.structure().encode()).hexdigest()[:16],
        "initial weights": digest_of(model.state_dict(model.initial)).hex()[:16],
    }
    return Plan(settings, model, pools, trial.test, fingerprints, origin.code)


def _warn_of_scarce_classes(pools: Pools, spec: TaskSpec) -> None:
    if not spec.classes:
        return
    counts = torch.bincount(torch.cat([pool.y for pool in pools.parts]), minlength=len(spec.classes)).tolist()
    enough = max(4, max(counts) - 1)
    if scarce := [f"{name} ({count})" for name, count in zip(spec.classes, counts, strict=True) if count < enough]:
        log.warning(
            "too few public rows for balanced samples, so these classes give what they have: %.500s", ", ".join(scarce)
        )
