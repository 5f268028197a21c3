"""A server's presence on its link, from before it has a plan: its roster, its notice and its status."""

import dataclasses
import logging
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import msgspec

from fedtier.common.config.settings import Settings
from fedtier.common.errors import InputError, RunError
from fedtier.common.storage import status
from fedtier.common.storage.files import write_atomically
from fedtier.common.storage.store import Store
from fedtier.link.flower.secure_sums import POLLS
from fedtier.link.grpc.client import PATIENCE
from fedtier.link.grpc.frames import Final, Notice
from fedtier.link.grpc.server import LinkServer
from fedtier.link.membership.roster import Roster, Rules
from fedtier.link.monitoring.vitals import Vitals
from fedtier.link.pki.enrolment import FleetFolder
from fedtier.server.totals import Totals

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Venue:
    """What stays the same for as long as the server's process lives."""

    out: Path
    grid: LinkServer
    fleet: FleetFolder | None  # None without TLS
    vitals: Vitals
    started: float = dataclasses.field(default_factory=time.time)


class Host:
    def __init__(self, settings: Settings, run: str, store: Store, venue: Venue, totals: Totals | None = None) -> None:
        self.settings, self.run, self._totals = settings, run, totals or Totals()
        self._out, self._grid, self._fleet, self._issued = venue.out, venue.grid, venue.fleet, venue.started
        self._expires = venue.fleet.server_credentials().identity.expires if venue.fleet else None
        self.roster = Roster(venue.grid, store, lambda: None)
        self._state: Any = "waiting"
        self._reason, self._since = "", time.time()
        self.final: Final | None = None  # once the results are written
        self.warnings: dict[str, str] = {}  # for the status, by subject
        self._lock = threading.Lock()
        vitals = venue.vitals
        vitals.roster, vitals.rounds = self.roster, settings.server.rounds
        vitals.state = lambda: "paused" if self.roster.paused else self._state
        own, edge = settings.server, settings.edge
        self.rules = self.devices_rules = Rules(own.deadline, own.quorum)
        if settings.topology.edges:
            self.devices_rules = Rules(edge.deadline, edge.quorum)
            # An edge may have to wait for a device in each of its rounds, and must not be given up for that.
            waits = edge.rounds * (POLLS if settings.privacy.group > 1 else 1) + 1
            self.rules = dataclasses.replace(self.rules, least=waits * (edge.deadline or PATIENCE))

    @contextmanager
    def announced(self) -> Iterator[None]:
        """While this is open, the children are told of the run and the status file is kept up to date."""
        stopped = threading.Event()
        publisher = threading.Thread(target=self._keep_publishing, args=(stopped,), daemon=True)
        self.publish()
        publisher.start()
        try:
            yield
        except BaseException as error:
            reason = str(error) if isinstance(error, Exception) else "it was told to stop"
            self.enter("finished" if self._state == "finishing" else "stopped", reason)
            raise
        finally:
            stopped.set()
            publisher.join()
            with suppress(RunError):  # a full disk may be why it stops
                self.publish()

    def wait_for_fleet(self) -> None:
        """Wait for the whole fleet, or for a quorum of it once no node has joined for `server.wait` seconds."""
        topology, roster = self.settings.topology, self.roster
        edges, devices = topology.edges or 0, topology.devices or 1
        most, grew = 0, time.monotonic()
        while True:
            reports = [peer.report for name in roster.members if (peer := self._grid.peers[name]).connection]
            rosters = [report.roster for report in reports if report and report.run == self.run]
            have_edges, have_devices = (len(rosters), sum(rosters)) if edges else (0, len(reports))
            if have_edges + have_devices > most:
                most, grew = have_edges + have_devices, time.monotonic()
            counts = [f"{have_edges} of {edges} edges"] * bool(edges) + [f"{have_devices} of {devices} devices"]
            self._reason = f"{' and '.join(counts)} have joined"
            if have_edges >= edges and have_devices >= devices:
                return
            enough = have_devices >= self.devices_rules.needed(devices) and (
                not edges or have_edges >= self.rules.needed(edges)
            )
            if enough and time.monotonic() - grew > self.settings.server.wait:
                log.warning("starting although only %s; the others can join late", self._reason)
                return
            roster.wait()

    def enter(self, state: str, reason: str = "") -> None:
        self._state, self._reason, self._since = state, reason, time.time()

    def _keep_publishing(self, stopped: threading.Event) -> None:
        """Runs on a thread of its own, so that a long evaluation does not look like a dead server."""
        while not stopped.wait(status.WRITTEN_EVERY):
            with suppress(RunError):  # the main thread meets a full disk at its next checkpoint
                self.publish()

    def _read_revocations(self, fleet: FleetFolder) -> None:
        try:
            self._grid.revoke(fleet.revoked())
        except InputError as error:  # the last list stays in force, so that nobody gets back in
            warning = f"no further revocation takes effect: {error}"
            if self.warnings.get("revocations") != warning:
                self.warnings["revocations"] = warning
                log.error("%s", warning)
        else:
            if self.warnings.pop("revocations", None):
                log.info("the revocations can be read again")

    def publish(self) -> None:
        """Pass on revocations and the run's end, and write the status."""
        with self._lock:
            totals, rules = self._totals, self.devices_rules
            if self._fleet:
                self._read_revocations(self._fleet)
            for_edges = tuple(sorted(self._grid.revoked)) if self.settings.topology.edges else ()
            self._grid.announce(Notice(self.run, self.final, rules.deadline, rules.quorum, for_edges, self._issued))

            nodes = self.roster.nodes()
            for peer in self._grid.peers.copy().values():
                nodes += [
                    node if peer.connection else msgspec.structs.replace(node, connected=False) for node in peer.devices
                ]
            paused = self.roster.paused
            now = status.Status(
                status.FORMAT,
                time.time(),
                "paused" if paused else self._state,
                paused or self._reason,
                totals.rounds,
                self.settings.server.rounds,
                self._since,
                totals.seconds / max(1, totals.rounds),
                self._expires,
                nodes,
                self.final.file if self.final else "",
                list(self.warnings.values()),
            )
            write_atomically(self._out / status.FILE, msgspec.json.encode(now), durable=False)
