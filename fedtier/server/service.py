"""`fedtier server`: wait for the fleet, run the rounds over it, and deliver the final model."""

import logging
import math
import threading
from collections import Counter
from pathlib import Path

from fedtier.common.config.settings import Settings
from fedtier.common.model.saved import MODEL_FILE, file_digest
from fedtier.common.runtime.threads import one_thread_per_operation
from fedtier.common.storage.names import RunKey
from fedtier.common.storage.spill import spilling_to
from fedtier.common.task.sums import figures
from fedtier.common.task.supervised import Metrics
from fedtier.link.flower.poll import Poll
from fedtier.link.grpc.client import PATIENCE
from fedtier.link.grpc.frames import Final
from fedtier.link.grpc.server import LinkServer
from fedtier.link.membership.delivery import Delivery
from fedtier.link.monitoring.vitals import Vitals, rounds_log
from fedtier.link.pki.enrolment import FleetFolder
from fedtier.link.pki.secure_sums import check_parent
from fedtier.report.files import last_scored
from fedtier.report.live import Show
from fedtier.report.measures import of_fleet
from fedtier.server.describing import described_plan, plan_at_hand
from fedtier.server.folder import RunFolder
from fedtier.server.hosting import Host, Venue
from fedtier.server.plan import Plan
from fedtier.server.progress import progress_bar
from fedtier.server.results import Summary
from fedtier.server.rounds import resume, run_rounds
from fedtier.server.totals import Totals

log = logging.getLogger(__name__)


class ServerService:
    def __init__(self, plan: Plan, folder: RunFolder, venue: Venue) -> None:
        self._plan, self._folder, self._vitals = plan, folder, venue.vitals
        self._host = Host(plan.settings, folder.run, folder.store, venue, folder.totals)
        self._count(folder.totals)

    def serve(self) -> Summary:
        with self._host.announced():
            summary = self._run()
            self._host.enter("finished")
        return summary

    def _run(self) -> Summary:
        plan, folder, store = self._plan, self._folder, self._folder.store
        trains = folder.totals.rounds < plan.settings.server.rounds
        if trains and not store.get(RunKey.STARTED):
            self._host.wait_for_fleet()
            store.put(RunKey.STARTED, b"yes")
            store.commit()
        strategy = resume(plan, folder)
        with progress_bar(folder, plan, shown=not rounds_log.isEnabledFor(logging.INFO)) as show:

            def watch(totals: Totals, metrics: Metrics) -> None:
                show(totals, metrics)
                self._round_done(totals)

            summary = run_rounds(strategy, plan, folder, self._host.roster.members, self._complete, watch)
        store.put(RunKey.STARTED, None)  # more rounds wait for the fleet again
        store.commit()

        found = {"shared": summary.get("device_metrics", {}), "personal": summary.get("personal_metrics", {})}
        self._vitals.device_quality = {model: figures(of_fleet(each)) for model, each in found.items()}
        if withheld := summary.get("withheld"):
            self._host.warnings["model"] = f"the model was withheld, and devices keep theirs: {withheld}."
        digest = "" if withheld else file_digest(folder.path / MODEL_FILE)
        final = self._host.final = Final(folder.run, folder.totals.rounds, digest, bool(withheld))
        self._vitals.withheld = final.withheld
        self._host.enter("finishing")
        self._host.publish()
        if not trains:
            log.info("staying for at least %.0f s, so that every node has time to dial", PATIENCE)
        children = None if withheld else strategy.prepare_delivery(final, summary.get("threshold"))
        delivery = Delivery(self._host.roster, children, final, trained=trains)
        while True:
            delivery.serve()
            if delivery.done(self._host.rules.deadline or PATIENCE):
                return summary
            self._host.roster.wait()

    def _complete(self, poll: Poll) -> None:
        self._host.enter("training")
        self._host.roster.complete(poll, self._host.rules)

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


def serve_run(
    settings: Settings, home: Path, out: Path, listen: str, fleet: FleetFolder | None, vitals: Vitals, show: Show
) -> Summary:
    """`home` is the CONFIG's folder. `fleet` is None without TLS."""
    check_parent(settings, [fleet.path] if fleet else [], tls=fleet is not None)
    with spilling_to(out):
        return _serve_run(settings, home, out, listen, fleet, vitals, show)


def _serve_run(
    settings: Settings, home: Path, out: Path, listen: str, fleet: FleetFolder | None, vitals: Vitals, show: Show
) -> Summary:
    plan, run = plan_at_hand(settings, home, out), None
    credentials, revoked = (fleet.server_credentials(), fleet.revoked()) if fleet else (None, frozenset())
    topology = (plan.settings if isinstance(plan, Plan) else settings).topology
    with LinkServer(listen, credentials, "edge" if topology.edges else "client", threading.Event(), revoked) as grid:
        children = f"{topology.edges} edges" if topology.edges else f"{topology.devices} devices"
        log.info("listening on %s for %s", listen, children)
        venue = Venue(out, grid, fleet, vitals)
        if not isinstance(plan, Plan):
            plan, run = described_plan(settings, home, plan.known, venue)
        with RunFolder(out, plan, run) as folder, one_thread_per_operation():
            show(out)
            return ServerService(plan, folder, venue).serve()
