"""A simulation from its settings to its RUN, whichever Grid carries the devices."""

import hashlib
import json
import re
from dataclasses import dataclass
from pathlib import Path

from flwr.serverapp import Grid

from fedtier.client.device import Device
from fedtier.common.architectures import Factory
from fedtier.common.briefing import Briefings
from fedtier.common.settings import Settings
from fedtier.common.store import Scope
from fedtier.common.threads import one_thread_per_operation
from fedtier.data.trial import Trial
from fedtier.edge.node import Edge
from fedtier.link.messages import node_id
from fedtier.link.poll import ask_everyone
from fedtier.server.folder import RunFolder, identity
from fedtier.server.plan import Origin, Plan, origin_of, plan_for
from fedtier.server.rounds import Summary, Watcher, resume, run_rounds
from fedtier.simulation.grids import DeviceGrid, EdgeGrid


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
    return Simulation(plan_for(settings, trial, origin), trial, origin.own)


def default_out(plan: Plan, name: str) -> Path:
    """A folder that the same settings and data lead to again, so that the same command resumes."""
    digest = hashlib.sha256(json.dumps(identity(plan)).encode()).hexdigest()[:8]
    return Path("runs") / re.sub(
        r"[^\w.-]", "_", f"{Path(name).name.partition('.')[0]}-{plan.settings.preset}-{digest}"
    )


def run_locally(simulation: Simulation, folder: RunFolder, watch: Watcher) -> Summary:
    briefings = Briefings(simulation.own)
    devices = [
        Device(name, rows, Scope(folder.store, f"device/{name}"), briefings)
        for name, rows in simulation.trial.devices.items()
    ]
    return run_over(DeviceGrid(devices, simulation.plan.model.layout.size), simulation, folder, watch)


def run_over(devices: Grid, simulation: Simulation, folder: RunFolder, watch: Watcher) -> Summary:
    """Run the server, and the edges beside it. `devices` knows each device by `node_id(name)`."""
    plan, trial, briefings = simulation.plan, simulation.trial, Briefings(simulation.own)
    edges = [
        Edge(name, {member: node_id(member) for member in members}, Scope(folder.store, f"edge/{name}"), briefings)
        for name, members in trial.edges.items()
    ]
    grid = EdgeGrid(edges, devices, in_turn=plan.model.random) if edges else devices
    with one_thread_per_operation():
        roster = {name: node_id(name) for name in trial.edges or trial.devices}
        return run_rounds(resume(plan, folder), plan, folder, roster, lambda poll: ask_everyone([poll], grid), watch)
