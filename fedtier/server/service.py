"""`fedtier server`: wait for the fleet, run the rounds over it, and deliver the final model."""

import dataclasses
import logging
import math
import threading
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec

from fedtier.common.errors import InputError, RunError
from fedtier.common.model.saved import MODEL_FILE, file_digest
from fedtier.common.runtime.threads import one_thread_per_operation
from fedtier.common.storage import status
from fedtier.common.storage.files import write_atomically
from fedtier.common.storage.names import RunKey
from fedtier.common.task.sums import figures
from fedtier.common.task.supervised import Metrics
from fedtier.link.flower.poll import Poll
from fedtier.link.grpc.client import PATIENCE
from fedtier.link.grpc.frames import Final, Notice
from fedtier.link.grpc.server import LinkServer
from fedtier.link.membership.delivery import Delivery
from fedtier.link.membership.roster import Roster, Rules
from fedtier.link.monitoring.vitals import Vitals, rounds_log
from fedtier.link.pki.enrolment import Fleet
from fedtier.report.files import last_scored
from fedtier.report.live import Show
from fedtier.report.measures import of_fleet
from fedtier.server.folder import RunFolder, Totals
from fedtier.server.plan import Plan
from fedtier.server.progress import progress_bar
from fedtier.server.rounds import Summary, resume, run_rounds

log = logging.getLogger(__name__)


class ServerService:
    def __init__(self, plan: Plan, folder: RunFolder, grid: LinkServer, fleet: Fleet | None, vitals: Vitals) -> None:
        self._plan, self._folder, self._grid, self._fleet = plan, folder, grid, fleet
        self._expires = fleet.server_credentials().identity.expires if fleet else None
        self._roster = Roster(grid, folder.store, lambda: None)
        self._state: Any = "waiting"
        self._reason, self._since = "", time.time()
        self._issued = time.time()
        self._final: Final | None = None  # once the results are written
        self._warnings: dict[str, str] = {}  # for the status, by subject
        self._lock = threading.Lock()
        self._vitals, vitals.roster, vitals.rounds = vitals, self._roster, plan.settings.server.rounds
        vitals.state = lambda: "paused" if self._roster.paused else self._state
        self._count(folder.totals)
        own, edge = plan.settings.server, plan.settings.edge
        self._rules = self._devices_rules = Rules(own.deadline, own.quorum)
        if plan.settings.topology.edges:
            self._devices_rules = Rules(edge.deadline, edge.quorum)
            # An edge may have to wait for a device in each of its rounds, and must not be given up for that.
            self._rules = dataclasses.replace(self._rules, least=(edge.rounds + 1) * (edge.deadline or PATIENCE))

    def serve(self) -> Summary:
        stopped = threading.Event()
        publisher = threading.Thread(target=self._keep_publishing, args=(stopped,), daemon=True)
        self._publish()
        publisher.start()
        try:
            summary = self._run()
        except BaseException as error:
            reason = str(error) if isinstance(error, Exception) else "it was told to stop"
            self._enter("finished" if self._state == "finishing" else "stopped", reason)
            raise
        else:
            self._enter("finished")
        finally:
            stopped.set()
            publisher.join()
            with suppress(RunError):  # a full disk may be why it stops
                self._publish()
        return summary

    def _run(self) -> Summary:
        plan, folder, store = self._plan, self._folder, self._folder.store
        trains = folder.totals.rounds < plan.settings.server.rounds
        if trains and not store.get(RunKey.STARTED):
            self._wait_for_fleet()
            store.put(RunKey.STARTED, b"yes")
            store.commit()
        strategy = resume(plan, folder)
        with progress_bar(folder, plan, shown=not rounds_log.isEnabledFor(logging.INFO)) as show:

            def watch(totals: Totals, metrics: Metrics) -> None:
                show(totals, metrics)
                self._round_done(totals)

            summary = run_rounds(strategy, plan, folder, self._roster.members, self._complete, watch)
        store.put(RunKey.STARTED, None)  # more rounds wait for the fleet again
        store.commit()

        found = {"shared": summary.get("device_metrics", {}), "personal": summary.get("personal_metrics", {})}
        self._vitals.device_quality = {model: figures(of_fleet(each)) for model, each in found.items()}
        if withheld := summary.get("withheld"):
            self._warnings["model"] = f"the model was withheld, and devices keep theirs: {withheld}."
        digest = "" if withheld else file_digest(folder.path / MODEL_FILE)
        final = self._final = Final(folder.run, folder.totals.rounds, digest, bool(withheld))
        self._vitals.withheld = final.withheld
        self._enter("finishing")
        self._publish()
        if not trains:
            log.info("staying for at least %.0f s, so that every node has time to dial", PATIENCE)
        delivery = Delivery(self._roster, None if withheld else strategy.prepare_delivery(final), final, trained=trains)
        while True:
            delivery.serve()
            if delivery.done(self._rules.deadline or PATIENCE):
                return summary
            self._roster.wait()

    def _wait_for_fleet(self) -> None:
        """Wait for the whole fleet, or for a quorum of it once no node has joined for `server.wait` seconds."""
        topology, roster = self._plan.settings.topology, self._roster
        edges, devices = topology.edges or 0, topology.devices or 1
        most, grew = 0, time.monotonic()
        while True:
            reports = [peer.report for name in roster.members if (peer := self._grid.peers[name]).connection]
            rosters = [report.roster for report in reports if report and report.run == self._folder.run]
            have_edges, have_devices = (len(rosters), sum(rosters)) if edges else (0, len(reports))
            if have_edges + have_devices > most:
                most, grew = have_edges + have_devices, time.monotonic()
            counts = [f"{have_edges} of {edges} edges"] * bool(edges) + [f"{have_devices} of {devices} devices"]
            self._reason = f"{' and '.join(counts)} have joined"
            if have_edges >= edges and have_devices >= devices:
                return
            enough = have_devices >= self._devices_rules.needed(devices) and (
                not edges or have_edges >= self._rules.needed(edges)
            )
            if enough and time.monotonic() - grew > self._plan.settings.server.wait:
                log.warning("starting although only %s; the others can join late", self._reason)
                return
            roster.wait()

    def _complete(self, poll: Poll) -> None:
        self._enter("training")
        self._roster.complete(poll, self._rules)

    def _count(self, totals: Totals) -> None:
        vitals = self._vitals
        vitals.round, vitals.timed, vitals.seconds = totals.rounds, totals.rounds, totals.seconds
        vitals.quality = figures(totals.metrics)
        vitals.train_loss = last.train_loss if (last := last_scored(self._folder.path)) else None
        vitals.run_bytes, vitals.verdicts = totals.bytes, {"device": totals.verdicts, "edge": totals.edge_verdicts}

    def _round_done(self, totals: Totals) -> None:
        vitals = self._vitals
        vitals.round_done(
            self._folder.run,
            totals.rounds,
            totals.seconds - vitals.seconds,
            metrics={k: v for k, v in figures(totals.metrics).items() if math.isfinite(v)},
            bytes={link: size - vitals.run_bytes[link] for link, size in totals.bytes.items()},
            verdicts=Counter(totals.verdicts) - Counter(vitals.verdicts["device"]),
            edge_verdicts=Counter(totals.edge_verdicts) - Counter(vitals.verdicts["edge"]),
        )
        self._count(totals)

    def _enter(self, state: str, reason: str = "") -> None:
        self._state, self._reason, self._since = state, reason, time.time()

    def _keep_publishing(self, stopped: threading.Event) -> None:
        """Runs on a thread of its own, so that a long evaluation does not look like a dead server."""
        while not stopped.wait(status.WRITTEN_EVERY):
            with suppress(RunError):  # the main thread meets a full disk at its next checkpoint
                self._publish()

    def _read_revocations(self, fleet: Fleet) -> None:
        try:
            self._grid.revoke(fleet.revoked())
        except InputError as error:  # the last list stays in force, so that nobody gets back in
            warning = f"no further revocation takes effect: {error}"
            if self._warnings.get("revocations") != warning:
                self._warnings["revocations"] = warning
                log.error("%s", warning)
        else:
            if self._warnings.pop("revocations", None):
                log.info("the revocations can be read again")

    def _publish(self) -> None:
        """Pass on revocations and the run's end, and write the status."""
        with self._lock:
            totals, rules = self._folder.totals, self._devices_rules
            if self._fleet:
                self._read_revocations(self._fleet)
            for_edges = tuple(sorted(self._grid.revoked)) if self._plan.settings.topology.edges else ()
            self._grid.announce(
                Notice(self._folder.run, self._final, rules.deadline, rules.quorum, for_edges, self._issued)
            )

            nodes = self._roster.nodes()
            for peer in self._grid.peers.copy().values():
                nodes += [
                    node if peer.connection else msgspec.structs.replace(node, connected=False) for node in peer.devices
                ]
            paused = self._roster.paused
            now = status.Status(
                status.FORMAT,
                time.time(),
                "paused" if paused else self._state,
                paused or self._reason,
                totals.rounds,
                self._plan.settings.server.rounds,
                self._since,
                totals.seconds / max(1, totals.rounds),
                self._expires,
                nodes,
                self._final.file if self._final else "",
                list(self._warnings.values()),
            )
            write_atomically(self._folder.path / status.FILE, msgspec.json.encode(now), durable=False)


def serve_run(plan: Plan, out: Path, listen: str, fleet: Fleet | None, vitals: Vitals, show: Show) -> Summary:
    """`fleet` is None without TLS."""
    credentials, revoked = (fleet.server_credentials(), fleet.revoked()) if fleet else (None, frozenset())
    role: status.Role = "edge" if plan.settings.topology.edges else "client"
    with LinkServer(listen, credentials, role, threading.Event(), revoked) as grid, RunFolder(out, plan) as folder:
        log.info(
            "listening on %s for %d %s",
            listen,
            *((n, "edges") if (n := plan.settings.topology.edges) else (plan.settings.topology.devices, "devices")),
        )
        show(out)
        with one_thread_per_operation():
            return ServerService(plan, folder, grid, fleet, vitals).serve()
