"""What a node remembers under Flower, which makes a new client for every message."""

from flwr.app import ConfigRecord, RecordDict

from fedtier.common.storage.content import Content


class ContextStore:
    """A store in `context.state`, which Flower keeps for a node from one message to the next."""

    def __init__(self, state: RecordDict) -> None:
        self._values = state.config_records.setdefault("fedtier", ConfigRecord())
        self.changed = ConfigRecord()  # an empty value is a removal

    def get(self, key: str) -> bytes | None:
        value = self._values.get(key)
        return value if isinstance(value, bytes) else None

    def put(self, key: str, value: Content | None) -> None:
        self.changed[key] = bytes(value or b"")
        if value is None:
            self._values.pop(key, None)
        else:
            self._values[key] = self.changed[key]

    def commit(self) -> None:
        """Flower saves the context when the reply leaves."""
