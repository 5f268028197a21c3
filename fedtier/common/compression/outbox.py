"""A child's side of the way up: compression with error feedback, and the values that stay behind."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import cast

import msgspec
import safetensors.numpy

from fedtier.common.compression.residuals import residual_bytes, residual_in
from fedtier.common.compression.serialising import as_sent, content_of, decode, encode, well_formed
from fedtier.common.compression.top_k import Rate, compress
from fedtier.common.compression.update import Update, Weights, finite, sparse
from fedtier.common.model.layout import Layout
from fedtier.common.model.local import Local
from fedtier.common.protocol.inbox import TrainInstruction
from fedtier.common.protocol.messages import Reply, RoundId, pack, unpack
from fedtier.common.protocol.run_setup import RunSetup
from fedtier.common.runtime.arrays import Array, to_numpy
from fedtier.common.runtime.hardware import crowded, is_cpu
from fedtier.common.runtime.kernels import kernels
from fedtier.common.storage.content import Pieces
from fedtier.common.storage.store import ChildKey, Store
from fedtier.common.task.examples import RowsOf

# What is left of a residual after each round that the node sat out. Others have moved the model meanwhile, and have
# probably done much of what it says.
FADING = 0.97


class _Last(msgspec.Struct):
    sent: bytes | None  # until its fate is settled
    round_id: RoundId = msgspec.field(name="turn")


class Outgoing:
    """An update on its way. It stands in a `Reply` for its bytes, which a parent in the same process can do without."""

    def __init__(self, update: Update, layout: Layout, encoded: bytes | None) -> None:
        """`update` is as the parent will read it. With nothing `encoded` it is dense, and is encoded when needed."""
        self.update, self._layout, self._encoded = update.placed(layout.device), layout, encoded

    def __len__(self) -> int:
        return self._layout.wire.dense_size if self._encoded is None else len(self._encoded)

    def __bytes__(self) -> bytes:
        return encode(self.update, self._layout) if self._encoded is None else self._encoded

    def content(self) -> bytes | Pieces:
        return content_of(self.update, self._layout) if self._encoded is None else self._encoded


@dataclass(frozen=True)
class Draft:
    outgoing: Outgoing
    residual: Array | None  # what does not travel

    def in_reply(self) -> memoryview:
        return cast(memoryview, self.outgoing)


class Outbox:
    """What compression leaves out is kept, and added to the next update.

    A draft that is not `sent` leaves no trace. An update that the parent rejected takes its residual with it. One that
    came too late goes back into the residual.
    """

    def __init__(self, store: Store) -> None:
        self._store = store
        self._on_gpu: tuple[bytes, Array] | None = None  # the stored residual, and its description in the store

    def with_residual(self, instruction: TrainInstruction, delta: Update) -> Update:
        """`delta`, which is dense, with what is left over from earlier updates added in place."""
        if about := self._store.get(ChildKey.RESIDUAL_OF):
            faded = FADING ** _rounds_between(unpack(about, _Last).round_id, instruction)
            kernels(delta.values).add_scaled(delta.values, self._residual(instruction), faded)
        return delta

    def draft(self, instruction: TrainInstruction, delta: Update, rate: Rate | None) -> Draft:
        """`delta` is dense, and is used up. With no `rate` it travels exactly."""
        return drafts(instruction.setup, [self.with_residual(instruction, delta)], rate)[0]

    def sent(self, instruction: TrainInstruction, draft: Draft) -> None:
        if draft.residual is not None:
            self._keep(draft.residual, _Last(bytes(draft.outgoing), instruction.round_id))

    def _keep(self, residual: Array, last: _Last) -> None:
        # Half the size. Its rounding error is a few thousandths of what compression itself left out.
        halved, about = kernels(residual).halved(residual), pack(last)
        self._store.put(ChildKey.RESIDUAL, residual_bytes(to_numpy(halved)))
        self._store.put(ChildKey.RESIDUAL_OF, about)
        self._on_gpu = None if is_cpu(halved.device) or crowded(halved.device) else (about, halved)

    def settle(self, instruction: TrainInstruction) -> None:
        """Act on what the parent says of the last update. It says so only once, so this is done for every request."""
        about = self._store.get(ChildKey.RESIDUAL_OF) if instruction.unused else None
        if (
            not instruction.unused
            or not about
            or not (last := unpack(about, _Last)).sent
            or last.round_id < instruction.unused.round_id
        ):
            return
        if instruction.unused.rejected and last.round_id == instruction.unused.round_id:
            self._store.put(ChildKey.RESIDUAL, None)
            self._store.put(ChildKey.RESIDUAL_OF, None)
        else:
            self._keep(
                decode(last.sent, instruction.setup.model.layout).add_to(self._residual(instruction)),
                _Last(None, last.round_id),
            )

    def learns_of_rejection(self, instruction: TrainInstruction) -> bool:
        """True once for each. The parent repeats it until an answer comes in time."""
        unused = instruction.unused
        if not unused or not unused.rejected or self._store.get(ChildKey.REJECTED) == pack(unused):
            return False
        self._store.put(ChildKey.REJECTED, pack(unused))
        return True

    def balance_after(self, change: int) -> int:
        """The node's recent updates that were used, less those refused. Once below zero, it stays so for the run."""
        balance = before = unpack(self._store.get(ChildKey.BALANCE) or pack(0), int)
        if before >= 0 and (balance := min(2, before + change)) != before:
            self._store.put(ChildKey.BALANCE, pack(balance))
        return balance

    def labels_sound(self, server_round: int, test: Callable[[], bool]) -> bool:
        """What `test` says of the node's labels. It is asked once in a server round, which has one first sample."""
        tested, sound = unpack(self._store.get(ChildKey.SOUND) or pack((-1, False)), tuple[int, bool])
        if tested != server_round:
            self._store.put(ChildKey.SOUND, pack((server_round, sound := test())))
        return sound

    def local_values(self) -> Weights | None:
        """Those of `client.local` as NumPy's arrays, once the node has trained."""
        saved = self._store.get(ChildKey.LOCAL)
        return Weights(**safetensors.numpy.load(saved)) if saved else None

    def starting_weights(self, instruction: TrainInstruction) -> Weights:
        """Those received, with the node's own values in the places of `client.local`."""
        local = Local.of(instruction.setup.model.layout, instruction.setup.settings.client.local)
        values = self.local_values() if local else None
        return local.filled(instruction.weights, values) if values else instruction.weights

    def without_local(self, instruction: TrainInstruction, trained: Weights, public: RowsOf[Array]) -> Weights:
        """Keep the local values of `trained`, and give it with the received ones in their places.

        Statistics must suit the layers before them, or the parent would judge a broken model. So the local ones are
        estimated on `public` rows.
        """
        model = instruction.setup.model
        if not (local := Local.of(model.layout, instruction.setup.settings.client.local)):
            return trained
        if finite(trained.parameters, trained.buffers):
            values = vars(local.values(trained))
            self._store.put(ChildKey.LOCAL, safetensors.numpy.save({k: to_numpy(v) for k, v in values.items()}))
        return model.with_statistics(local.filled(trained, local.values(instruction.weights)), public, local.buffers)

    def _residual(self, instruction: TrainInstruction) -> Array:
        if self._on_gpu and self._on_gpu[0] == self._store.get(ChildKey.RESIDUAL_OF):
            halved = self._on_gpu[1]
        else:
            halved = instruction.setup.model.layout.array(residual_in(self._store.get(ChildKey.RESIDUAL) or b""))
        return kernels(halved).restored(halved)


def drafts(setup: RunSetup, deltas: Sequence[Update], rate: Rate | None) -> list[Draft]:
    """For several nodes at once, from their updates `with_residual`."""
    layout = setup.model.layout
    if rate is None:
        updates = [as_sent(sparse(update), layout) for update in deltas] if setup.settings.client.l1 else deltas
        return [Draft(Outgoing(u, layout, None if u.positions is None else encode(u, layout)), None) for u in updates]
    return [
        Draft(Outgoing(update, layout, encoded), update.add_to(whole.values, -1.0))
        for whole, (encoded, update) in zip(deltas, compress(deltas, layout, rate), strict=True)
    ]


def _rounds_between(last: RoundId, instruction: TrainInstruction) -> int:
    per_round = instruction.setup.settings.edge.rounds if instruction.round_id.edge else 1
    return max(0, (instruction.round_id.server - last.server) * per_round + instruction.round_id.edge - last.edge - 1)


def received(reply: Reply, layout: Layout) -> Update:
    """The reply's update, well formed. Raises MalformedError."""
    sent: object = reply.update
    return well_formed(sent.update, layout) if isinstance(sent, Outgoing) else decode(reply.update or b"", layout)
