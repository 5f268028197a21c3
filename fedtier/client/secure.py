"""Turns a device's update into a vector for its parent to sum, and masks it if the run has secure sums."""

import functools
import hashlib
import logging
import weakref
from dataclasses import dataclass, replace

from fedtier.common.aggregation.verdicts import TRAIN_LOSS
from fedtier.common.compression.outbox import received
from fedtier.common.compression.update import Weights
from fedtier.common.errors import MalformedError, UnfitError
from fedtier.common.privacy.choice import summands_for
from fedtier.common.privacy.secure.masks import context_of
from fedtier.common.privacy.secure.member import Member, RefusedError, Signer
from fedtier.common.privacy.secure.messages import RollCall, Terms, question_in
from fedtier.common.privacy.shortened import Shortened
from fedtier.common.privacy.summands import Integers, encode_vector
from fedtier.common.protocol.feed import full_digest
from fedtier.common.protocol.inbox import TrainInstruction
from fedtier.common.protocol.messages import Query, Reply, Request, RoundId, pack, unpack, unsqueeze
from fedtier.common.protocol.run_setup import RunSetup
from fedtier.common.runtime.seeds import generator
from fedtier.common.storage.store import ChildKey, Store

log = logging.getLogger(__name__)
# The simulated devices of a process share their set-up and their models, and work out each digest once.
_digests = weakref.WeakKeyDictionary[RunSetup | Weights, bytes]()
shared_summands = functools.lru_cache(maxsize=1)(summands_for)


@dataclass(frozen=True)
class _Begun:
    instruction: TrainInstruction
    terms: Terms
    context: bytes


class SumParticipant:
    """Every request goes to `step` first. Training is preceded by `begin`, and followed by `reply` or `sealed`."""

    def __init__(self, store: Store, signer: Signer | None = None) -> None:
        """A device without TLS has no `signer`."""
        self._store, self.signer = store, signer
        self._begun: _Begun | None = None

    @property
    def _member(self) -> Member:
        if self.signer is None:
            raise UnfitError(
                "the run has secure sums (privacy.group), whose members know each other by their certificates. "
                "Enrol this device with `fedtier enrol`, and start it without --insecure."
            )
        return Member(self._store, self.signer)

    @property
    def group_size(self) -> int:
        """The size of the device's group in the round that it has begun."""
        return max(1, len(self._begun.terms.group)) if self._begun else 1

    def begin(self, request: Request, instruction: TrainInstruction) -> TrainInstruction | Reply:
        """Return the instruction to train on, or the reply if the device must not train."""
        setup, round_id = instruction.setup, instruction.round_id
        if setup.settings.privacy.group == 1:
            self._begun = _Begun(instruction, Terms(()), b"") if setup.settings.privacy.is_on else None
            return instruction
        terms = unpack(request.question, Terms)
        if setup not in _digests:
            _digests[setup] = hashlib.sha256(unsqueeze(self._store.get(ChildKey.SETUP) or b"")).digest()
        if instruction.weights not in _digests:
            _digests[instruction.weights] = full_digest(instruction.weights)
        digests = _digests[setup], _digests[instruction.weights]
        context = context_of(instruction.run, round_id, *digests, instruction.lr_factor, pack((terms, request.draw)))
        try:
            if advert := self._member.admit(round_id, context, terms.group, setup.settings.privacy.group):
                return Reply(round_id, "update", memoryview(advert))
        except RefusedError as error:
            return _refusal(round_id, error)
        # The notice of unused updates differs by device, and would let a parent single out one member.
        self._begun = _Begun(replace(instruction, unused=None), terms, context)
        return self._begun.instruction

    def reply(self, vector: Integers) -> Reply:
        """Send the vector as the reply to the request that was given to `begin`."""
        assert self._begun, "`begin` comes first"
        begun, self._begun = self._begun, None
        round_id, group = begun.instruction.round_id, begun.terms.group
        bits = shared_summands(begun.instruction.setup).bits(max(1, len(group)))
        if not group:  # the size of a reply is seen by more than the parent, so only noised values may set it
            has_noise = begun.instruction.setup.settings.privacy.trust == "nobody"
            return Reply(round_id, "update", memoryview(encode_vector(vector, 1 if has_noise else bits)))
        return Reply(
            round_id, "update", memoryview(self._member.advertise(round_id, begun.context, group, vector, bits))
        )

    def sealed(self, reply: Reply, *, clipped: bool = True) -> Reply:
        """Replace an ordinary reply with its masked vector, if the request is part of a secure sum.

        A device with no update takes part with zeros, so that its parent cannot tell.
        """
        if not (begun := self._begun) or reply.kind == "failed":
            return reply
        if begun.instruction.setup.settings.privacy.epsilon is not None:
            assert reply.update is None, "with differential privacy, only a vector with its noise may leave"
            return reply
        shortened = shared_summands(begun.instruction.setup)
        assert isinstance(shortened, Shortened)
        instruction, loss = begun.instruction, reply.all_metrics().get(TRAIN_LOSS, 0.0)
        update = received(reply, instruction.setup.model.layout) if reply.kind == "update" else None
        rng = generator(instruction.setup.settings.seed, "rounding", *instruction.round_id, self._member.name)
        vector = shortened.vector(instruction.weights, update, loss, begun.terms, rng, clipped=clipped)
        return self.reply(vector)

    def step(self, request: Request) -> Reply | None:
        """Answer a later step of a secure sum. Return None for any other request."""
        self._begun = None
        if request.query != Query.SECURE_SUM:
            return None
        question, member, round_id = question_in(request.question), self._member, request.round_id
        if isinstance(question, RollCall):
            return Reply(round_id, "sums", sums=pack(member.group))
        try:
            answer = member.answer(round_id, question)
        except MalformedError as error:
            return _refusal(round_id, error)
        return Reply(round_id, "sums", sums=answer)


def _refusal(round_id: RoundId, error: MalformedError) -> Reply:
    log.warning("staying out of this round's secure sum: %s", error)
    return Reply(round_id, "abstained", reason=str(error))
