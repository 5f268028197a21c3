"""A simulation from its settings to its RUN, whichever Grid carries the devices."""

import dataclasses
import functools
import hashlib
import json
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

from flwr.serverapp import Grid

from fedtier.client.device import Device
from fedtier.client.local import finish
from fedtier.common.config.settings import Settings
from fedtier.common.errors import InputError
from fedtier.common.model.architectures import Factory
from fedtier.common.protocol.run_setup import RunSetups
from fedtier.common.runtime.threads import one_thread_per_operation
from fedtier.common.storage.store import Scope
from fedtier.common.training.batched.grouping import light, together
from fedtier.data.trial import Trial
from fedtier.edge.node import Edge
from fedtier.link.flower.messages import node_id
from fedtier.link.flower.poll import ask_everyone
from fedtier.server.folder import RunFolder, identity
from fedtier.server.plan import Origin, Plan, origin_of, plan_for
from fedtier.server.rounds import Summary, Watcher, resume, run_rounds
from fedtier.simulation.attacks.adaptive import Coalition
from fedtier.simulation.attacks.faults import backdoor_test
from fedtier.simulation.attacks.hostile import Attacker, HostileEdge, Tampering, cast, unchecked
from fedtier.simulation.grids import DeviceGrid, EdgeGrid, Finish


@dataclass(frozen=True)
class Simulation:
    plan: Plan
    trial: Trial
    own: Factory | None  # makes the user's model


def load(settings: Settings, folder: Path) -> Simulation:
    """`folder` is the CONFIG's, to which its paths are relative."""
    origin = origin_of(settings, folder)
    return prepare(settings, origin.trial(settings), origin)


def prepare(settings: Settings, trial: Trial, origin: Origin) -> Simulation:
    plan = plan_for(settings, trial, origin)
    if settings.attack.kind == "backdoor":
        if not trial.spec.classes or trial.spec.integers:
            raise InputError("attack.kind = 'backdoor' needs classes, and inputs that are no tokens. Choose another.")
        plan = dataclasses.replace(plan, backdoor=backdoor_test(trial.test, trial.spec))
    return Simulation(plan, trial, origin.own)


def default_out(plan: Plan, name: str) -> Path:
    """A folder that the same settings and data lead to again, so that the same command resumes."""
    digest = hashlib.sha256(json.dumps(identity(plan)).encode()).hexdigest()[:8]
    return Path("runs") / re.sub(
        r"[^\w.-]", "_", f"{Path(name).name.partition('.')[0]}-{plan.settings.preset}-{digest}"
    )


def _in_process(
    simulation: Simulation, folder: RunFolder, names: Iterable[str], kind: Callable[..., Device], finish: Finish
) -> Grid:
    setups, rows, plan = RunSetups(simulation.own), simulation.trial.devices, simulation.plan
    devices = [kind(name, rows[name], Scope(folder.store, f"device/{name}"), setups) for name in names]
    return DeviceGrid(devices, together(plan.model, plan.settings.client.batch), finish)


def run_locally(simulation: Simulation, folder: RunFolder, watch: Watcher) -> Summary:
    return run_over(
        _in_process(simulation, folder, simulation.trial.devices, Device, finish), simulation, folder, watch
    )


def run_over(devices: Grid, simulation: Simulation, folder: RunFolder, watch: Watcher) -> Summary:
    """Run the server, and the edges and attackers beside it. `devices` knows each device by `node_id(name)`."""
    plan, trial, setups = simulation.plan, simulation.trial, RunSetups(simulation.own)
    bad_edges, bad_devices = cast(plan.settings, trial)
    grid = devices
    if bad_devices:
        rows, adaptive = [trial.devices[name] for name in bad_devices], plan.settings.attack.kind == "adaptive"
        coalition = Coalition(rows, plan.settings.seed) if adaptive else None
        kind, finish = functools.partial(Attacker, plan=plan), functools.partial(unchecked, coalition=coalition)
        attackers = _in_process(simulation, folder, bad_devices, kind, finish)
        grid = Tampering([attackers, devices], bad_devices, plan)
    if trial.edges:
        edges = [
            (HostileEdge if name in bad_edges else Edge)(
                name, _roster(members), Scope(folder.store, f"edge/{name}"), setups
            )
            for name, members in trial.edges.items()
        ]
        grid = EdgeGrid(edges, grid, in_turn=light(plan.model))
        grid = Tampering([grid], bad_edges, plan) if bad_edges else grid
    with one_thread_per_operation():
        roster = _roster(trial.edges or trial.devices)
        return run_rounds(resume(plan, folder), plan, folder, roster, lambda poll: ask_everyone([poll], grid), watch)


def _roster(names: Iterable[str]) -> dict[str, int]:
    return {name: node_id(name) for name in names}
