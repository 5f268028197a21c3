"""A device as its parent sees it: a request in, and a reply out."""

from collections.abc import Callable
from dataclasses import replace
from typing import cast

import msgspec
import numpy as np

from fedtier.client.foreign import ForeignClient
from fedtier.client.holdout import DeviceRows, divided
from fedtier.client.large import LargeDevice, is_large
from fedtier.client.ledger import KEPT_PRIVATE, Ledger
from fedtier.client.local import Prepared, finish, prepare
from fedtier.client.personal import personal_weights, with_local
from fedtier.client.private import PrivateRows, silenced
from fedtier.client.rows import Loader
from fedtier.client.scoring import parts_of, persistence_of, sums_of
from fedtier.client.secure import SumParticipant
from fedtier.common.compression.outbox import Outbox
from fedtier.common.compression.update import Weights
from fedtier.common.errors import UnfitError
from fedtier.common.model.alarms import alarm_share, normal_in, own_threshold
from fedtier.common.privacy.summands import Integers
from fedtier.common.protocol.inbox import Inbox, TrainInstruction
from fedtier.common.protocol.messages import Draw, Query, Reply, Request, pack, squeeze
from fedtier.common.protocol.run_setup import RunSetup, RunSetups
from fedtier.common.protocol.scores import DeviceScores, Parts, quality
from fedtier.common.runtime.arrays import Array, quietly
from fedtier.common.runtime.threads import one_thread_in_numpy
from fedtier.common.storage.store import Store
from fedtier.common.task.examples import Rows, RowsOf
from fedtier.common.task.sums import FEWEST_ROWS, Sums
from fedtier.common.training.trainer import train
from fedtier.data.snapshots.reading import OnDisk

Source = Rows | Loader | ForeignClient


class DeviceNode:
    """Does what `Device.fit` does, but sends only the change. A simulation trains many nodes' jobs together."""

    def __init__(
        self,
        name: str,
        source: Source,
        store: Store,
        setups: RunSetups,
        install: Callable[[TrainInstruction], None] = lambda instruction: None,
    ) -> None:
        """A `Loader` is called once, when the run is known. `install` is given the run's final model."""
        self.name, self._source, self._install = name, source, install
        self._inbox, self._outbox = Inbox(store, setups), Outbox(store)
        self.participant, self.ledger = SumParticipant(store), Ledger(store)
        self._loaded: RowsOf[Array] | OnDisk | None = None
        self._rows: DeviceRows | None = None
        self._large: LargeDevice | None = None
        self._private_rows: PrivateRows | None = None
        self.test: Rows | None = None  # a simulation may give test rows to report on in place of held-out ones
        self._personal: tuple[bytes, Weights] | None = None  # with the digest of the model that it was made of
        self._steering: Sums | None = None  # validation scores of the model that this request brought
        self.quality: dict[str, dict[str, float]] = {}  # of the final model on this device

    @property
    def size(self) -> int:
        """The number of its rows, or 0 if that is not known yet."""
        return len(self._source) if isinstance(self._source, Rows) else 0

    @quietly
    def reply(self, request: Request) -> Reply:
        with one_thread_in_numpy():
            step = self.prepare(request)
        if isinstance(step, Reply):
            return self.with_scores(step)
        trained = train([step.job])  # a large model takes every core
        with one_thread_in_numpy():
            return self.with_scores(finish([step], trained)[0])

    def with_scores(self, reply: Reply) -> Reply:
        """Add the validation scores to the reply to the last request, and mask it if the run has secure sums."""
        scores, self._steering = self._steering, None
        return self.participant.sealed(msgspec.structs.replace(reply, sums=pack(scores)) if scores else reply)

    def prepare(self, request: Request) -> Prepared | Reply:
        """Return the job to train or, if the request needs nothing from our trainer, the reply."""
        instruction = self.participant.step(request) or self._inbox.open(request)
        if isinstance(instruction, Reply):
            return instruction
        self.ledger.admit(instruction.setup)
        if instruction.final:
            self._install(instruction)
            return Reply(instruction.round_id, "stored")
        if instruction.query and instruction.setup.settings.privacy.is_on:
            return Reply(instruction.round_id, "abstained", reason=KEPT_PRIVATE)
        if instruction.query:
            return self._scores(instruction)
        if isinstance(instruction := self.participant.begin(request, instruction), Reply):
            return instruction
        if instruction.setup.settings.privacy.epsilon:
            return self._private(instruction, request.draw)
        scores = instruction.setup.scores_each_round and not instruction.setup.settings.privacy.is_on
        if scores and instruction.round_id.edge <= 1:  # the model is the server's
            self._steering = self._steering_sums(instruction)
        if isinstance(self._source, ForeignClient):
            return self._source.reply(instruction, self._outbox)
        if not len(rows := self.rows(instruction.setup).training):
            return Reply(instruction.round_id, "abstained", reason="no rows")
        if self._large:
            return self._large.prepare(instruction, self._outbox)
        return prepare(instruction, self.name, rows, self._outbox)

    def _private(self, instruction: TrainInstruction, draw: Draw | None) -> Reply:
        if isinstance(self._source, ForeignClient):
            raise UnfitError("its own client does not show each row's gradient, which privacy.epsilon clips.")
        self._private_rows = self._private_rows or PrivateRows(instruction.setup, self._all_rows(instruction.setup))
        if reason := self.ledger.charge(instruction.setup, draw):
            return Reply(instruction.round_id, "abstained", reason=reason)
        return self._reply_with(instruction, self._private_rows.vector(instruction, self.participant.group_size))

    def _reply_with(self, instruction: TrainInstruction, vector: Integers) -> Reply:
        return self.participant.reply(vector)

    def personal(self, instruction: TrainInstruction) -> Weights | None:
        """This device's own version of the run's final model. None if the run makes none."""
        setup, client = instruction.setup, instruction.setup.settings.client
        if not (client.personalise or client.local):
            return None
        if isinstance(self._source, ForeignClient):
            return self._outbox.starting_weights(instruction)
        if not self._personal or self._personal[0] != instruction.route.digest:  # it is scored, and then installed
            rows, local = self.rows(setup), self._outbox.local_values()
            self._personal = (
                instruction.route.digest,
                personal_weights(
                    setup.model, instruction.weights, local, rows.training, rows.steering, setup.settings, self.name
                ),
            )
        return self._personal[1]

    def own_threshold(self, instruction: TrainInstruction, weights: Weights) -> float | None:
        """Return the alarm threshold for `weights`. None means that the fleet's applies."""
        setup, share = instruction.setup, alarm_share(instruction.setup.settings)
        is_shared = weights is instruction.weights and not setup.model.spec.anomaly
        if not share or is_shared or isinstance(self._source, ForeignClient):
            return None
        parts = parts_of(setup.model, weights, self.rows(setup))
        spec = setup.model.spec
        return own_threshold(normal_in([parts.steering, parts.reported], spec), spec, share, instruction.threshold)

    def _steering_sums(self, instruction: TrainInstruction) -> Sums | None:
        if isinstance(self._source, ForeignClient):
            return self._source.sums(replace(instruction, weights=self._outbox.starting_weights(instruction)))
        setup, rows, local = instruction.setup, self.rows(instruction.setup), self._outbox.local_values()
        weights = with_local(setup.model, instruction.weights, local, rows.training, setup.settings)
        return sums_of(setup.model, weights, rows.steering)

    def _scores(self, instruction: TrainInstruction) -> Reply:
        setup, model, final = instruction.setup, instruction.setup.model, instruction.query == Query.SCORE
        own = self.personal(instruction) if final else None
        if isinstance(self._source, ForeignClient):
            shared = Parts(self._source.sums(instruction))
            scores = DeviceScores(shared, Parts(self._source.sums(replace(instruction, weights=own)) if own else None))
            reason = f"its client did not evaluate {FEWEST_ROWS} rows"
        else:
            rows, weights = self.rows(setup), instruction.weights
            if setup.partial:  # a rival was not trained with this device's local parameters
                local = self._outbox.local_values() if final else None
                weights = with_local(model, weights, local, rows.training, setup.settings)
            shared = parts_of(model, weights, rows)
            scores = DeviceScores(shared, parts_of(model, own, rows) if own else Parts(), persistence_of(model, rows))
            reason = f"fewer than {FEWEST_ROWS} rows to report on"
        if not scores.shared.reported:
            return Reply(instruction.round_id, "abstained", reason=reason)
        if final:
            self.quality = quality({self.name: scores}, model.spec)
        return Reply(instruction.round_id, "sums", sums=squeeze(pack(scores)))

    def _all_rows(self, setup: RunSetup) -> RowsOf[Array] | OnDisk:
        assert not isinstance(self._source, ForeignClient), "a user's own client keeps its rows to itself"
        if self._loaded is None:
            source = self._source
            self.name, rows = silenced(source, self.name)(setup) if callable(source) else (self.name, source)
            self._loaded = rows if is_large(rows, setup) or isinstance(rows, Rows) else rows.take(np.arange(len(rows)))
        return self._loaded

    def rows(self, setup: RunSetup) -> DeviceRows:
        if self._rows is None:
            if is_large(source := self._all_rows(setup), setup):
                self._large = LargeDevice(source, setup, self.name, self.test)
                self._rows = self._large.rows
            else:
                timed = setup.model.spec.schema.timing is not None
                self._rows = divided(cast(Rows, source), setup.settings, self.name, self.test, timed=timed)
        return self._rows
