"""A deployed server's plan, for which it may first have to ask the devices to describe their rows."""

import logging
import secrets
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from fedtier.common.aggregation.verdicts import Verdict
from fedtier.common.config.settings import BUILT_IN, Settings
from fedtier.common.errors import InputError
from fedtier.common.protocol.descriptions import Question, read_description
from fedtier.common.protocol.messages import Query, Request, RoundId, pack, unpack
from fedtier.common.storage.names import RUN_FILE, SUMMARY_FILE, NodeKey, RunKey
from fedtier.common.storage.store import MemoryStore
from fedtier.common.task.description import Description, added
from fedtier.common.task.spec import TaskSpec
from fedtier.common.text import printable
from fedtier.common.unlogged import unlogged
from fedtier.data.trial import described, settled_by_server
from fedtier.link.flower.poll import drive
from fedtier.link.flower.queries import AskedAlike, gather
from fedtier.report.files import Ending, read
from fedtier.server.folder import CHECKPOINT, checkpoint_of
from fedtier.server.hosting import Host, Venue
from fedtier.server.origin import Origin, origin_of
from fedtier.server.plan import Plan, plan_for

log = logging.getLogger(__name__)
MOST_REASONS = 5


@dataclass(frozen=True)
class Undescribed:
    """A new run that waits for its devices' descriptions."""

    known: TaskSpec | None  # None: the schema too is to come from them


def plan_at_hand(settings: Settings, home: Path, out: Path) -> Plan | Undescribed:
    """`home` is the CONFIG's folder. A run that has begun keeps the description that it began with."""
    if not wants_descriptions(settings):
        return load_plan(settings, home)
    if (out / CHECKPOINT).exists():
        with closing(checkpoint_of(out)) as store:
            begun, saved = (out / RUN_FILE).exists() or store.get(RunKey.IDENTITY), store.get(RunKey.DESCRIPTION)
        if begun:
            return load_plan(settings, home, unpack(saved, Description) if saved else None)
    log.info("data: %s", described(settings.data, devices=False))
    with unlogged():  # the plan is made again, and says the same then
        if known := known_spec(settings, home):
            load_plan(settings, home)  # so that a mistake shows before the wait for the fleet
    return Undescribed(known)


def described_plan(settings: Settings, home: Path, known: TaskSpec | None, venue: Venue) -> tuple[Plan, str]:
    """The plan, and the id under which the fleet knows the run. Until it returns, a restart begins a new run."""
    members = MemoryStore()
    host = Host(settings, secrets.token_hex(4), members, venue)
    with closing(checkpoint_of(venue.out)) as store, host.announced():
        host.wait_for_fleet()
        host.enter("waiting", "the devices are describing their rows")
        fleet, silent = _asked(host, Question.of(settings, known))
        needed = host.devices_rules.needed(fleet.devices + len(silent))
        if not known and fleet.devices < needed:
            raise InputError(
                f"{fleet.devices} devices described their rows, and the schema needs {needed}. "
                "Put right what follows and start again, or set data.schema.",
                *_reasons(silent),
            )
        for reason in _reasons(silent):
            log.warning("going on without the description of %s", reason)
        plan = load_plan(settings, home, fleet if fleet.devices else None)
        if not known and (spec := plan.model.spec).schema.fleet_classes:
            silent = _asked(host, Question.of(settings, spec, classes_only=True))[1]
            if lost := [verdict for verdict in silent if verdict.verdict == "abstained"]:
                raise InputError(*_reasons(lost))
        log.info("%d devices have described their rows", fleet.devices)
        store.put(RunKey.DESCRIPTION, pack(fleet) if fleet.devices else None)
        store.put(NodeKey.ROSTER, members.get(NodeKey.ROSTER))
        store.put(RunKey.STARTED, b"yes")
        store.commit()
    return plan, host.run


def _asked(host: Host, question: Question) -> tuple[Description, list[Verdict]]:
    """The sum of the descriptions, and the verdicts on the nodes whose own is not in it."""
    topology = host.settings.topology

    def read(data: bytes, name: str) -> Description:
        report = host.roster.grid.peers[name].report
        most = max(topology.devices or 1, report.roster if report else 0) if topology.edges else 1
        return read_description(data, most)

    request = Request(host.run, RoundId(0), memoryview(b""), query=Query.DESCRIBE, question=pack(question))
    children = AskedAlike(request, edges=bool(topology.edges))
    found = drive(gather(children, host.roster.members, read), lambda poll: host.roster.complete(poll, host.rules))
    # An edge abstains only when all of its devices have, and their reasons say more.
    own = [verdict for verdict in found.verdicts if not topology.edges or verdict.verdict != "abstained"]
    return added(found.values.values()), [verdict for verdict in own + found.below if verdict.verdict != "kept"]


def _reasons(verdicts: list[Verdict]) -> list[str]:
    by_reason: dict[str, list[str]] = {}
    for verdict in verdicts:
        by_reason.setdefault(verdict.reason or "no answer came", []).append(verdict.node)
    return [printable(f"{', '.join(names):.200}: {reason}") for reason, names in by_reason.items()][:MOST_REASONS]


def wants_descriptions(settings: Settings) -> bool:
    """Whether a deployed server asks the devices to describe their rows before it can make its plan."""
    data = settings.data
    unseen = data.has_own_files and bool(settings.topology.devices) and data.source not in BUILT_IN
    silent = settings.client.source or settings.privacy.is_on
    return unseen and not (data.released or data.schema is not None or silent)


def known_spec(settings: Settings, folder: Path) -> TaskSpec | None:
    """What a server that `wants_descriptions` sends with its request. None: the schema is to come from the devices."""
    origin = _deployed_origin(settings, folder)
    if origin.own.loader:
        return origin.trial(settings, devices=False).spec
    return settled_by_server(settings, origin.earlier_spec(settings), origin.own.model)[0]


def load_plan(settings: Settings, folder: Path, fleet: Description | None = None) -> Plan:
    """For a deployed server, which has no use for the devices' rows if it knows how many devices there are.

    `fleet` is the sum of the devices' descriptions. A run that resumes must be given the one that it began with.
    """
    origin = _deployed_origin(settings, folder)
    return plan_for(settings, origin.trial(settings, devices=not settings.topology.devices, fleet=fleet), origin)


def _deployed_origin(settings: Settings, folder: Path) -> Origin:
    if settings.attack.kind:
        raise InputError("attack.kind is for simulations. Remove [attack] to deploy.")
    origin = origin_of(settings, folder, role="server")
    if origin.start and (ending := read(origin.start.run / SUMMARY_FILE, Ending)) and ending.withheld:
        # The new model would only have to match the withheld one, and so would carry its faults to the devices.
        raise InputError(
            f"model.start: the model of {origin.start.run} was withheld, as its summary.json says. "
            "Start from a RUN whose model was delivered, or raise server.rounds to train that one further."
        )
    if settings.data.has_own_files and not settings.topology.devices and not settings.data.source:
        raise InputError("topology.devices is not set, and the server's files do not tell. Set it, and topology.edges.")
    return origin
