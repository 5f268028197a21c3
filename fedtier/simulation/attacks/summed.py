"""Bad devices in secure sums. They follow the protocol, but put into it what they like, and as large as they like."""

from collections.abc import Collection, Iterable, Sequence

import msgspec
import numpy as np
from flwr.app import Message
from flwr.serverapp import Grid

from fedtier.client.local import Prepared
from fedtier.common.compression.outbox import received
from fedtier.common.compression.serialising import encode
from fedtier.common.compression.update import Update
from fedtier.common.errors import MalformedError
from fedtier.common.privacy.summands import Integers
from fedtier.common.protocol.inbox import TrainInstruction
from fedtier.common.protocol.messages import Reply, Request, pack
from fedtier.common.runtime.arrays import to_numpy
from fedtier.link.flower.messages import ThinGrid, answer, reply_in
from fedtier.server.plan import Plan
from fedtier.simulation.attacks.hostile import Attacker, Tampering
from fedtier.simulation.grids import DeviceGrid


class SummedAttacker(Attacker):
    """It cannot see the honest devices' updates, so the attackers' own stand in for them."""

    _length = 0  # of its private vectors

    def prepare(self, request: Request) -> Prepared | Reply:
        self._trains = True
        return super().prepare(request)

    def with_scores(self, reply: Reply) -> Reply:
        """Its update stays open for tampering, until it is `sealed`."""
        return reply

    def _reply_with(self, instruction: TrainInstruction, vector: Integers) -> Reply:
        """Under differential privacy the vector stands for the update, at the front of one."""
        layout, self._length = instruction.setup.model.layout, len(vector)
        values = layout.array(np.pad(vector, (0, layout.size - len(vector))).astype(np.float32))
        encoded = encode(Update(values, None, instruction.weights.buffers), layout)
        self._layout = layout
        return Reply(instruction.round_id, "update", memoryview(encoded))

    def sealed(self, reply: Reply) -> Reply:
        try:
            if self._length and reply.update:
                values = to_numpy(received(reply, self._layout).values)[: self._length]
                return self.participant.reply(np.rint(values).astype(np.int64))
            return self.participant.sealed(reply, clipped=False)
        except MalformedError:  # whole numbers have no NaN, so it sends zeros or, under privacy.epsilon, abstains
            return self.participant.sealed(msgspec.structs.replace(reply, kind="abstained", update=None))


class InSums(ThinGrid):
    """As `Tampering`, but the bad updates are forged before their masks go on, and without sight of the others."""

    def __init__(self, grids: Sequence[Grid], bad: Collection[str], plan: Plan, claimed_rows: int) -> None:
        """`grids` are that of the attackers, and that of all devices."""
        super().__init__()
        attackers, self._honest = grids
        assert isinstance(attackers, DeviceGrid), "attackers run in the server's process"
        self._attackers = {node: one for node, one in attackers.devices.items() if isinstance(one, SummedAttacker)}
        self._forging = Tampering([attackers], bad, plan, claimed_rows)

    def get_node_ids(self) -> Iterable[int]:
        return self._honest.get_node_ids()

    def send_and_receive(self, messages: Iterable[Message], *, timeout: float | None = None) -> list[Message]:
        honest = {message.metadata.dst_node_id: message for message in messages}
        bad = {node: honest.pop(node) for node in self._attackers if node in honest}
        said = {reply.metadata.src_node_id: reply_in(reply) for reply in self._forging.send_and_receive(bad.values())}
        sealed = [answer(bad[node], pack(self._attackers[node].sealed(reply))) for node, reply in said.items()]
        return [*sealed, *(self._honest.send_and_receive(honest.values()) if honest else ())]
