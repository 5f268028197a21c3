"""A device as its parent sees it: a request in, and a reply out."""

from collections.abc import Callable

from fedtier.client.foreign import ForeignClient
from fedtier.client.holdout import DeviceRows, divided
from fedtier.client.local import Prepared, finish, prepare
from fedtier.client.rows import Loader
from fedtier.common.compression.outbox import Outbox
from fedtier.common.protocol.inbox import Inbox, TrainInstruction
from fedtier.common.protocol.messages import Reply, Request
from fedtier.common.protocol.run_setup import RunSetup, RunSetups
from fedtier.common.storage.store import Store
from fedtier.common.task.examples import Rows
from fedtier.common.training.trainer import train

Source = Rows | Loader | ForeignClient


class DeviceNode:
    """It does what `Device.fit` does, and sends only the change. A simulation trains many nodes' jobs together."""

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
        self._rows: DeviceRows | None = None

    @property
    def size(self) -> int:
        """Its rows, if they are known."""
        return len(self._source) if isinstance(self._source, Rows) else 0

    def reply(self, request: Request) -> Reply:
        step = self.prepare(request)
        return step if isinstance(step, Reply) else finish([step], train([step.job]))[0]

    def prepare(self, request: Request) -> Prepared | Reply:
        """A job, or the reply if there is nothing for our trainer to do."""
        instruction = self._inbox.open(request)
        if isinstance(instruction, Reply):
            return instruction
        if instruction.final:
            self._install(instruction)
            return Reply(instruction.round_id, "stored")
        if isinstance(self._source, ForeignClient):
            return self._source.reply(instruction, self._outbox)
        if not len(rows := self.rows(instruction.setup).training):
            return Reply(instruction.round_id, "abstained", reason="no rows")
        return prepare(instruction, self.name, rows, self._outbox)

    def rows(self, setup: RunSetup) -> DeviceRows:
        assert not isinstance(self._source, ForeignClient), "a user's own client keeps its rows to itself"
        if self._rows is None:
            if callable(self._source):
                self.name, self._source = self._source(setup)
            self._rows = divided(self._source, setup.settings, self.name)
        return self._rows
