"""Everything that the server needs for a run, checked before a file is written."""

import hashlib
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import msgspec
import torch
from torch.optim import Optimizer

from fedtier.common.compression.top_k import Rate, most_bytes
from fedtier.common.compression.update import Weights
from fedtier.common.config.conflicts import conflicts, public_users, without_public_rows
from fedtier.common.config.importing import names_code
from fedtier.common.config.settings import Settings
from fedtier.common.errors import InputError
from fedtier.common.model.architectures import build
from fedtier.common.model.model import Model
from fedtier.common.model.saved import Code
from fedtier.common.protocol.messages import MAX_FIELD
from fedtier.common.protocol.own_code import TIERS, OwnCode
from fedtier.common.task.datasets import portable
from fedtier.common.task.examples import Examples, Indices, Pools, Rows
from fedtier.common.task.fingerprints import digest_of, expanded_fingerprint, full_fingerprint
from fedtier.common.training.job import check_optimizer
from fedtier.common.training.statistics import has_local_statistics
from fedtier.data.schedule import suited, suited_to_optimizer, without_whitening_of_noise
from fedtier.data.trial import Trial
from fedtier.link.flower.groups import check_groups
from fedtier.link.flower.stock import stock_step
from fedtier.server.effort import in_proportion
from fedtier.server.odd_inputs import sample_of
from fedtier.server.origin import Origin
from fedtier.server.private import for_privacy

log = logging.getLogger(__name__)
DEVICE_TESTS = "devices' test rows"


@dataclass(frozen=True)
class Plan:
    settings: Settings  # with the topology filled in
    model: Model
    pools: Pools
    test: Rows
    fingerprints: dict[str, str]  # by what they are of: a resumed run must have the same
    code: Code | None
    own: OwnCode
    device_rows: float = 0.0  # that a device has on average, if the server knows
    opaque: bool = False  # it has objects from Python, whose changes no fingerprint would show
    backdoor: Examples | None = None  # test rows with a simulated attacker's trigger, labelled as it wants them
    coded: Mapping[str, Sequence[Rows]] = field(default_factory=dict)  # rows with codes, by their fingerprint's key
    device_sample: Examples | None = None  # of the devices' rows, if the server has them
    partial: bool = False  # as in `RunSetup`. There is then no `test`
    test_owners: Mapping[str, Indices] = field(default_factory=dict)  # as in `Trial`
    from_python: bool = False  # as in `Details`
    start: Weights | None = None  # of the first round, if not the model's initial weights

    @property
    def has_device_tests(self) -> bool:
        return DEVICE_TESTS in self.fingerprints

    def matches(self, key: str, noted: object) -> bool:
        """Whether a RUN's fingerprint is this plan's."""
        return noted == self.fingerprints[key] or (
            key in self.coded and noted == expanded_fingerprint(self.model.spec, *self.coded[key])
        )


def plan_for(settings: Settings, trial: Trial, origin: Origin) -> Plan:
    topology, pools = settings.topology, trial.pools
    size = (len(trial.edges), len(trial.devices)) if trial.devices else (topology.edges or 0, topology.devices or 1)
    settings = suited(settings.with_topology(*size).with_values({"model": origin.architecture}), trial)
    settings = without_whitening_of_noise(settings, trial)
    if not len(pools.edge_held) + len(pools.server_held):
        settings = without_public_rows(settings)
    own, spec = origin.own, msgspec.structs.replace(trial.spec, own_task=origin.own.task is not None)
    if settings.data.alarms and not spec.anomaly and (len(spec.classes) != 2 or spec.own_task):
        raise InputError('data.alarms needs two classes under the built-in task, or data.task = "anomaly". Remove it.')
    check_optimizer(settings, own.task)
    check_groups(settings, map(len, trial.edges.values()))
    module = build(settings.model, spec, settings.seed, own.model)
    module = origin.start.fill(module) if origin.start else module
    model = Model(module, spec, settings.client.train, settings.seed, task=own.task, sample=_sample(trial))
    optimizer = model.task.optimizer([parameter for parameter in model.module.parameters() if parameter.requires_grad])
    settings = suited_to_optimizer(settings, optimizer)
    if problems := list(conflicts(settings)):  # again, now that the data has fixed the topology
        raise InputError(*problems)
    if partial := has_local_statistics(model, settings.client.local) and not pools.shared:
        if trial.test and not trial.device_tests:
            log.warning("the test rows go unused: with client.local and no public rows, only devices have whole models")
        trial = replace(trial, test=trial.test.none())
    for tier in TIERS:
        if tier in own.strategies or not names_code(getattr(settings, tier).strategy):  # an edge may load its own
            stock_step(tier, getattr(settings, tier), own.strategies.get(tier))
    _check_size(model)
    _check_budget(settings, model)
    if labelled := all(map(len, pools.parts)):
        _warn_of_scarce_classes(pools, model)
    elif users := public_users(settings, needed=True):
        raise InputError(f"{', '.join(users)} need 4 labelled public rows or more. Give those, or set data.public = 0.")
    if public_users(settings) or spec.schema.has_windows or (settings.client.whiten and not labelled):
        pools = Pools(*(portable(part, spec) for part in pools.parts))
    settings = in_proportion(settings, model, pools.server_held, trial.census.mean_rows)
    settings, start = for_privacy(settings, model, pools, warm=not origin.start)
    rows = {"public rows": trial.pools.parts, "test rows": [trial.test], "devices' rows": [*trial.devices.values()]}
    rows |= {DEVICE_TESTS: [*trial.device_tests.values()]} if trial.device_tests else {}
    fingerprints = {key: full_fingerprint(spec, *parts) for key, parts in rows.items()} | {
        "model's layers": hashlib.sha256(model.structure().encode()).hexdigest()[:16],
        "initial weights": digest_of(model.state_dict(model.initial, copy=False)).hex()[:16],
    }
    fingerprints |= _of_optimizer(optimizer)
    if trial.told and (not trial.devices or settings.data.schema):  # the server's rows may not show that it changed
        fingerprints["schemas"] = hashlib.sha256(msgspec.json.encode(spec)).hexdigest()[:16]
    return Plan(
        settings,
        model,
        pools,
        trial.test,
        fingerprints,
        origin.code,
        own,
        device_rows=trial.census.mean_rows,
        opaque=origin.opaque,
        coded=rows if spec.coding else {},
        device_sample=sample_of(rows["devices' rows"]),
        partial=partial,
        test_owners=trial.test_owners,
        from_python=bool(origin.datasets),
        start=start,
    )


def _check_size(model: Model) -> None:
    if (size := model.layout.wire.dense_size) > MAX_FIELD:
        raise InputError(
            f"the model's trained weights take {size / 2**30:.2f} GiB, and a message carries less than 4 GiB of them. "
            "Train a part of it with client.train, or use a smaller model."
        )


def _check_budget(settings: Settings, model: Model) -> None:
    budget = settings.client.budget
    if budget and budget < (least := most_bytes(Rate(1, settings.client.bits, 0), model.layout)):
        raise InputError(f"client.budget = {budget} leaves no room for an update. This model needs {least} or more.")


def _sample(trial: Trial) -> Rows | None:
    """Rows to try a user's task on. A server that has none uses zeros of the right shape."""
    if rows := trial.test or trial.pools.shared:
        return rows
    if isinstance(none := trial.test, Examples):
        return Examples(none.x.new_zeros(2, *none.x.shape[1:]), none.y.new_zeros(2))
    return next(filter(None, trial.devices.values()), None)


def _of_optimizer(optimizer: Optimizer | None) -> dict[str, str]:
    """A change of a task's loss shows in the test loss. A change of its optimiser would not show."""
    if not optimizer:
        return {}
    groups = [
        [group.get(key) for key in ("lr", "momentum", "betas", "weight_decay")] for group in optimizer.param_groups
    ]
    return {"optimiser's settings": f"{type(optimizer).__name__} {groups}"}


def _warn_of_scarce_classes(pools: Pools, model: Model) -> None:
    if not (spec := model.spec).classes or not model.supervised:
        return
    counts = torch.bincount(torch.cat([pool.y for pool in pools.parts]), minlength=len(spec.classes)).tolist()
    enough = max(4, max(counts) - 1)
    if scarce := [f"{name} ({count})" for name, count in zip(spec.classes, counts, strict=True) if count < enough]:
        log.warning(
            "too few public rows for balanced samples, so these classes give what they have: %.500s", ", ".join(scarce)
        )
