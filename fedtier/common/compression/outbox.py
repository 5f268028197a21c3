"""A child's side of the way up: compression with error feedback."""

from collections.abc import Sequence
from dataclasses import dataclass

import msgspec
import safetensors.torch
import torch
from torch import Tensor

from fedtier.common.compression.serialising import decode, encode
from fedtier.common.compression.top_k import Rate, compress
from fedtier.common.compression.update import Update, sparse
from fedtier.common.protocol.inbox import TrainInstruction
from fedtier.common.protocol.messages import RoundId, pack, unpack
from fedtier.common.protocol.run_setup import RunSetup
from fedtier.common.storage.store import ChildKey, Store

# What is left of a residual after each round that the node sat out. Others have moved the model meanwhile, and have
# probably done much of what it says.
FADING = 0.97


class _Last(msgspec.Struct):
    sent: bytes | None  # until its fate is settled
    round_id: RoundId = msgspec.field(name="turn")


@dataclass(frozen=True)
class Draft:
    encoded: bytes
    update: Update  # as the parent will read it
    residual: Tensor | None  # what does not travel


class Outbox:
    """What compression leaves out is kept, and added to the next update.

    A draft that is not `sent` leaves no trace. An update that the parent rejected takes its residual with it. One that
    came too late goes back into the residual.
    """

    def __init__(self, store: Store) -> None:
        self._store = store

    def with_residual(self, instruction: TrainInstruction, delta: Update) -> Update:
        """`delta`, which is dense, with what is left over from earlier updates added in place."""
        if about := self._store.get(ChildKey.RESIDUAL_OF):
            delta.values.add_(
                self._residual(instruction), alpha=FADING ** _rounds_between(unpack(about, _Last).round_id, instruction)
            )
        return delta

    def draft(self, instruction: TrainInstruction, delta: Update, rate: Rate | None) -> Draft:
        """`delta` is dense, and is used up. With no `rate` it travels exactly."""
        return drafts(instruction.setup, [self.with_residual(instruction, delta)], rate)[0]

    def sent(self, instruction: TrainInstruction, draft: Draft) -> None:
        if draft.residual is not None:
            self._keep(draft.residual, _Last(draft.encoded, instruction.round_id))

    def _keep(self, residual: Tensor, last: _Last) -> None:
        # Half the size. Its rounding error is a few thousandths of what compression itself left out.
        self._store.put(ChildKey.RESIDUAL, safetensors.torch.save({"residual": residual.to(torch.bfloat16).cpu()}))
        self._store.put(ChildKey.RESIDUAL_OF, pack(last))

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

    def _residual(self, instruction: TrainInstruction) -> Tensor:
        return (
            safetensors.torch.load(self._store.get(ChildKey.RESIDUAL) or b"")["residual"]
            .to(instruction.setup.model.device)
            .float()
        )


def drafts(setup: RunSetup, owed: Sequence[Update], rate: Rate | None) -> list[Draft]:
    """For several nodes at once, from what each is `with_residual`."""
    layout = setup.model.layout
    if rate is None:
        updates = map(sparse, owed) if setup.settings.client.l1 else owed
        return [Draft(encode(update, layout), update, None) for update in updates]
    return [
        Draft(encoded, update, update.add_to(whole.values, -1.0))
        for whole, (encoded, update) in zip(owed, compress(owed, layout, rate), strict=True)
    ]


def _rounds_between(last: RoundId, instruction: TrainInstruction) -> int:
    per_round = instruction.setup.settings.edge.rounds if instruction.round_id.edge else 1
    return max(0, (instruction.round_id.server - last.server) * per_round + instruction.round_id.edge - last.edge - 1)
