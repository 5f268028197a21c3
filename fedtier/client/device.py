"""The device as a Flower `NumPyClient`."""

from collections.abc import Callable

import numpy as np
from flwr.client import NumPyClient
from flwr.common import NDArrays, Scalar

from fedtier.client.local import Prepared, finish, job_for, self_validation_for
from fedtier.client.rows import Loader
from fedtier.common.compression.outbox import Outbox
from fedtier.common.protocol.inbox import Inbox, TrainInstruction
from fedtier.common.protocol.messages import Reply, Request, pack, unpack
from fedtier.common.protocol.run_setup import RunSetups
from fedtier.common.storage.store import Store
from fedtier.common.task.examples import Examples
from fedtier.common.training.trainer import train


class Device(NumPyClient):
    """`fit` is `prepare`, `train` and `finish`. A simulation calls the same three, with many jobs in the middle."""

    def __init__(
        self,
        name: str,
        rows: Examples | Loader,
        store: Store,
        setups: RunSetups,
        install: Callable[[TrainInstruction], None] = lambda instruction: None,
    ) -> None:
        """A function for `rows` is called once, when the run is known. `install` is given the run's final model."""
        self.name, self._rows, self._install = name, rows, install
        self._inbox, self._outbox = Inbox(store, setups), Outbox(store)

    @property
    def size(self) -> int:
        """Its rows, once they are loaded."""
        return 0 if callable(self._rows) else len(self._rows)

    def fit(self, parameters: NDArrays, config: dict[str, Scalar]) -> tuple[NDArrays, int, dict[str, Scalar]]:
        """The one array in, and the one out, are the bytes of a request and of its reply."""
        reply = self.reply(unpack(parameters[0].data, Request))
        return [np.frombuffer(pack(reply), np.uint8)], reply.examples, {}

    def reply(self, request: Request) -> Reply:
        step = self.prepare(request)
        return step if isinstance(step, Reply) else finish([step], train([step.job]))[0]

    def respond(self, request: bytes) -> bytes:
        """`fit`, for carriers that deal in bytes."""
        return self.fit([np.frombuffer(request, np.uint8)], {})[0][0].tobytes()

    def prepare(self, request: Request) -> Prepared | Reply:
        """A job, or the reply if there is nothing to train."""
        instruction = self._inbox.open(request)
        if isinstance(instruction, Reply):
            return instruction
        if instruction.final:
            self._install(instruction)
            return Reply(instruction.round_id, "stored")
        if callable(self._rows):
            self.name, self._rows = self._rows(instruction.setup)
        if not len(self._rows):
            return Reply(instruction.round_id, "abstained", reason="no rows")
        validation = self_validation_for(instruction)
        job = job_for(instruction, self.name, self._rows, validation.scorer.rows)
        return Prepared(instruction, len(self._rows), validation, job, self._outbox)
