"""A simulation from its settings to its RUN, whichever Grid carries the devices."""

import dataclasses
import functools
import hashlib
import itertools
import json
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from flwr.serverapp import Grid

from fedtier.client.local import finish
from fedtier.client.node import DeviceNode
from fedtier.common.aggregation.verdicts import edge_labels
from fedtier.common.config.released import resuming
from fedtier.common.config.settings import Settings
from fedtier.common.errors import InputError
from fedtier.common.protocol.run_setup import RunSetups
from fedtier.common.runtime.heap import keeping_freed_memory
from fedtier.common.runtime.threads import one_thread_per_operation
from fedtier.common.storage.names import device_scope, edge_scope
from fedtier.common.storage.store import Scope
from fedtier.common.task.parts import in_memory
from fedtier.common.training.batched.grouping import light, together
from fedtier.common.unlogged import unlogged
from fedtier.data.trial import Trial
from fedtier.edge.node import Edge
from fedtier.link.flower.messages import node_id
from fedtier.link.flower.poll import ask_everyone
from fedtier.server.folder import RunFolder
from fedtier.server.identity import holds, identity
from fedtier.server.origin import Origin, origin_of
from fedtier.server.plan import Plan, plan_for
from fedtier.server.results import Summary
from fedtier.server.rounds import Watcher, resume, run_rounds
from fedtier.simulation.attacks.adaptive import Coalition
from fedtier.simulation.attacks.backdoors import Trigger, backdoor_test
from fedtier.simulation.attacks.hostile import IN_THE_ROWS, Attacker, HostileEdge, Tampering, bad_nodes, unchecked
from fedtier.simulation.attacks.summed import InSums, SummedAttacker
from fedtier.simulation.grids import DeviceGrid, EdgeGrid, Finish, Fleet


@dataclass(frozen=True)
class Simulation:
    plan: Plan
    trial: Trial
    claimed_rows: int = 1_000_000  # by each attacker


def load(settings: Settings, folder: Path) -> Simulation:
    """`folder` is the CONFIG's, to which its paths are relative."""
    origin = origin_of(settings, folder)
    return prepare(settings, origin.trial(settings), origin)


def prepare(settings: Settings, trial: Trial, origin: Origin) -> Simulation:
    plan = plan_for(settings, trial, origin)
    kind, spec = settings.attack.kind, plan.model.spec
    if kind in IN_THE_ROWS and (spec.own_task or spec.anomaly):
        raise InputError(f"attack.kind = {kind!r} changes labels, which this task may not have. Choose another.")
    if kind == "backdoor":
        if not spec.classes or spec.integers:
            raise InputError("attack.kind = 'backdoor' needs classes, and inputs that are no tokens. Choose another.")
        if plan.partial:
            raise InputError("attack.kind = 'backdoor' is scored on the shared model. Give client.local public rows.")
        plan = dataclasses.replace(plan, backdoor=backdoor_test(in_memory(trial.test), Trigger.of(settings, spec)))
    return Simulation(plan, trial)


def default_out(plan: Plan, name: str, prefix: str = "", inside: str = "") -> Path:
    """A folder that the same settings and data lead to again, so that the same command resumes.

    The digest in its name changes when a release adds a setting, so folders with other digests are looked into too.
    `inside` is where such a folder keeps the run's description. An `opaque` plan always gets a new folder.
    """
    stem = _stem(name, prefix) + plan.settings.preset
    usual = Path("runs", f"{stem}-{hashlib.sha256(json.dumps(identity(plan)).encode()).hexdigest()[:8]}")
    if plan.opaque:
        numbered = (usual.with_name(f"{usual.name}-{number}") for number in itertools.count(1))
        return next(folder for folder in numbered if not folder.exists())
    earlier = () if usual.exists() else sorted(usual.parent.glob(f"{stem}-{'[0-9a-f]' * 8}"))
    return next((folder for folder in earlier if holds(folder / inside, plan)), usual)


def released_out(settings: Settings, origin: Origin, name: str, prefix: str = "", inside: str = "") -> Path | None:
    """The folder in which release 0.1 began this run, if any. `default_out` misses it if the schema had rare values."""
    for folder in sorted(Path("runs").glob(f"{_stem(name, prefix)}{settings.preset}-{'[0-9a-f]' * 8}")):
        if (then := resuming(settings, folder / inside)) is not settings:
            with suppress(InputError), unlogged():
                if holds(folder / inside, prepare(then, origin.trial(then), origin).plan):
                    return folder
    return None


def _stem(name: str, prefix: str) -> str:
    return re.sub(r"[^\w.-]", "_", f"{prefix}{Path(name).name.partition('.')[0]}-")


def _in_process(
    simulation: Simulation, folder: RunFolder, names: Iterable[str], kind: Callable[..., DeviceNode], finish: Finish
) -> DeviceGrid:
    plan, trial = simulation.plan, simulation.trial
    fleet = Fleet(trial.devices, trial.paths, RunSetups(plan.own, plan.model), trial.device_tests)
    devices = [fleet.node(name, Scope(folder.store, device_scope(name)), kind) for name in names]
    return DeviceGrid(devices, together(plan.model, plan.settings.client.batch), finish)


def run_locally(simulation: Simulation, folder: RunFolder, watch: Watcher) -> Summary:
    devices = _in_process(simulation, folder, simulation.trial.devices, DeviceNode, finish)
    return run_over(devices, simulation, folder, watch)


def run_over(devices: Grid, simulation: Simulation, folder: RunFolder, watch: Watcher) -> Summary:
    """Run the server, and the edges and attackers beside it. `devices` knows each device by `node_id(name)`."""
    plan, trial, setups = simulation.plan, simulation.trial, RunSetups(simulation.plan.own, simulation.plan.model)
    bad_edges, bad_devices = bad_nodes(plan.settings, trial)
    grid = devices
    if bad_devices:
        rows, adaptive = [trial.devices[name] for name in bad_devices], plan.settings.attack.kind == "adaptive"
        coalition = Coalition(rows, plan.settings.seed) if adaptive else None
        summed = plan.settings.privacy.is_on
        kind = functools.partial(SummedAttacker if summed else Attacker, plan=plan)
        finish = functools.partial(unchecked, coalition=coalition)
        attackers = _in_process(simulation, folder, bad_devices, kind, finish)
        grid = (InSums if summed else Tampering)([attackers, devices], bad_devices, plan, simulation.claimed_rows)
    if trial.edges:
        edges = [
            (HostileEdge if name in bad_edges else Edge)(
                name, _roster(members), Scope(folder.store, edge_scope(name)), setups
            )
            for name, members in trial.edges.items()
        ]
        grid = EdgeGrid(edges, grid, in_turn=light(plan.model))
        grid = Tampering([grid], bad_edges, plan, simulation.claimed_rows) if bad_edges else grid
    with keeping_freed_memory(), one_thread_per_operation():
        roster = _roster(trial.edges or trial.devices)
        labels = edge_labels(trial.edges, trial.devices)  # as the suspects are named
        strategy, bad = resume(plan, folder), bad_devices + [labels[name] for name in bad_edges]
        return run_rounds(strategy, plan, folder, roster, lambda poll: ask_everyone([poll], grid), watch, bad)


def _roster(names: Iterable[str]) -> dict[str, int]:
    return {name: node_id(name) for name in names}
