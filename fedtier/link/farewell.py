"""Handing a run's final model to every child, also to one that turns up after the end."""

import logging
import time

from fedtier.common.protocol import pack, unpack
from fedtier.common.store import Store
from fedtier.common.update import Weights
from fedtier.link.children import Children
from fedtier.link.frames import Final
from fedtier.link.messages import node_id
from fedtier.link.muster import Muster
from fedtier.link.poll import Poll

log = logging.getLogger(__name__)
LONGEST_DELIVERY = 1800.0  # seconds that a connected child may keep its parent from exiting


class Farewell:
    def __init__(self, muster: Muster, children: Children, store: Store, final: Final, weights: Weights) -> None:
        self._muster, self._store, self._final = muster, store, final
        children.begin((final[1], 0), weights, final=True)
        self._poll = Poll(children, {})
        muster.hub.reply_limit = self._poll.reply_limit
        self._tried: dict[str, bytes] = {}  # the process that each child was last sent it in
        rounds, served = unpack(store.get("served") or pack((0, [])), tuple[int, set[str]])
        self._served = served if rounds == final[1] else set()
        self._began = time.monotonic()

    def serve(self) -> None:
        """Send the model to whoever is connected and lacks it. Does not wait."""
        hub, poll, before = self._muster.hub, self._poll, len(self._served)
        poll.receive(hub.pull_messages(poll.waiting))
        for name, peer in hub.peers.copy().items():
            if peer.holds == self._final:
                self._served.add(name)
            elif peer.line and self._tried.get(name) != peer.instance:
                self._tried[name] = peer.instance
                poll.add(name, node_id(name))
        hub.push_messages(poll.requests())
        if len(self._served) > before:
            self._store.put("served", pack((self._final[1], sorted(self._served))))
            self._store.commit()

    def done(self, patience: float) -> bool:
        """Whether every child of this run has the model, or has been away for `patience` seconds since the end."""
        now, peers = time.monotonic(), self._muster.hub.peers
        lacking = [
            peers[name] for name in (self._muster.known | self._tried.keys()) - self._served - self._poll.failed()
        ]
        if any(
            now - self._began < LONGEST_DELIVERY if p.line else now - max(p.left, self._began) < patience
            for p in lacking
        ):
            return False
        if lacking:
            names = ", ".join(sorted(peer.name for peer in lacking))
            # A child that stored it may have left just as this node crashed, so all that is known is its silence.
            log.warning("%.500s did not confirm the final model. If they lack it, start them and this node", names)
        return True
