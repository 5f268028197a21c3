"""Delivering a run's final model to every child, also to one that connects after the end."""

import logging
import math
import time

from fedtier.link.flower.children import Children
from fedtier.link.flower.messages import node_id
from fedtier.link.flower.poll import Poll
from fedtier.link.grpc.client import PATIENCE
from fedtier.link.grpc.frames import Final
from fedtier.link.grpc.peer import Peer
from fedtier.link.membership.roster import Roster

log = logging.getLogger(__name__)
LONGEST_DELIVERY = 1800.0  # seconds that a connected child may keep its parent from exiting
AGAIN_AFTER = 2.0  # seconds, at least, before a child that has lost the model is sent it again


class Delivery:
    """Relies on what each child reports now, because a model that it stored earlier may have been lost or replaced."""

    def __init__(self, roster: Roster, children: Children | None, final: Final, *, trained: bool) -> None:
        """`children` are ready to be sent the model. They are None if it is withheld, which the notice tells them.

        Unless this process has `trained`, it does not know its children, and stays until all have had time to dial.
        """
        self._roster, self.final = roster, final
        self._poll, roster.refusals = children and Poll(children, {}), {}
        if children:
            roster.grid.reply_limit = children.reply_limit
        self._tried: dict[str, tuple[bytes, float]] = {}  # the process that each child was last sent it in, and when
        self._began = time.monotonic()
        self._stays_until = self._began + (0 if trained else PATIENCE)

    def serve(self) -> None:
        """Send the model to whoever is connected and lacks it. Does not wait."""
        grid, poll, now = self._roster.grid, self._poll, time.monotonic()
        if not poll:
            return
        poll.receive(grid.pull_messages(poll.waiting))
        failed = poll.failed()
        for name, peer in grid.peers.copy().items():
            if peer.connection and peer.holds != self.final:
                instance, tried = self._tried.get(name, (None, -math.inf))
                lost = name in poll.answers and name not in failed and now - tried > AGAIN_AFTER
                if instance != peer.instance or lost:
                    self._tried[name] = peer.instance, now
                    poll.add(name, node_id(name))
        grid.push_messages(poll.requests())
        self._roster.refusals = {
            name: f"did not store the model: {poll.answers[name].reason}"[:1000]
            for name in poll.failed()
            if grid.peers[name].holds != self.final
        }

    def _has_it(self, peer: Peer) -> bool:
        """An edge must also have passed it on, or the run's last status would show its devices' old models."""
        report = peer.report
        passed_on = (
            peer.role != "edge" or not peer.connection or (report is not None and report.delivered == self.final)
        )
        return peer.holds == self.final and passed_on

    def _awaited(self) -> list[Peer]:
        roster = self._roster
        return [
            peer
            for name, peer in roster.grid.peers.copy().items()
            if (peer.connection or name in roster.known or name in self._tried)
            and name not in roster.refusals
            and not self._has_it(peer)
        ]

    def delivered(self) -> bool:
        """Whether every child that is connected has the model, or has refused it."""
        return not any(peer.connection for peer in self._awaited())

    def done(self, patience: float) -> bool:
        """Whether every child of this run has the model, or has been away for `patience` seconds since the end."""
        now, lacking = time.monotonic(), self._awaited()
        if now < self._stays_until or any(
            now - self._began < LONGEST_DELIVERY if p.connection else now - max(p.left, self._began) < patience
            for p in lacking
        ):
            return False
        if names := ", ".join(sorted({peer.name for peer in lacking} | self._roster.refusals.keys())):
            # A child that stored it may have left just as this node crashed, so all that is known is its silence.
            if self.final.withheld:
                log.warning("%.500s did not confirm the end of the run, and may go on waiting for it", names)
            else:
                log.warning("%.500s did not confirm the final model. If they lack it, start them and this node", names)
        return True
