"""One round's asking: who has answered what, and at what cost in bytes."""

import logging
from collections import Counter
from collections.abc import Iterable, Mapping

import msgspec
from flwr.app import Message, RecordDict

from fedtier.common.errors import MalformedError
from fedtier.common.verdicts import Verdict
from fedtier.link.children import Answer, Children
from fedtier.link.messages import instruction

log = logging.getLogger(__name__)
MAX_ASKS = 3  # a child may lack the brief, and then the frozen weights


def _size(content: RecordDict) -> int:
    return sum(len(array.data) for arrays in content.array_records.values() for array in arrays.values())


class Poll:
    def __init__(self, children: Children, nodes: Mapping[str, int]) -> None:
        self._children, self._nodes = children, nodes
        self._names = {node: name for name, node in nodes.items()}
        self._asks: Counter[str] = Counter()
        self._up: Counter[str] = Counter()
        self._down: Counter[str] = Counter()
        self.answers: dict[str, Answer] = {}
        self.to_ask = list(nodes)

    def requests(self) -> list[Message]:
        names, self.to_ask = self.to_ask, []
        contents = {name: self._children.request(name) for name in names}
        self._asks.update(names)
        self._down.update({name: _size(content) for name, content in contents.items()})
        return [instruction(content, self._nodes[name]) for name, content in contents.items()]

    def receive(self, replies: Iterable[Message]) -> None:
        for reply in replies:
            name = self._names.get(reply.metadata.src_node_id)
            if name is None or name in self.answers or name in self.to_ask:
                log.warning("ignored a reply from %s, of whom none is awaited", name or reply.metadata.src_node_id)
            elif answer := self._read(name, reply):
                self.answers[name] = answer
                if answer.verdict in ("malformed", "failed"):
                    log.warning("no update from %s, %s: %r", name, answer.verdict, answer.reason)
            else:
                self.to_ask.append(name)

    def _read(self, name: str, reply: Message) -> Answer | None:
        if reply.has_error():
            return Answer(verdict="failed", reason=str(reply.error.reason)[-1000:])
        self._up[name] += _size(reply.content)
        try:
            answer = self._children.read(name, reply)
        except MalformedError as error:
            return Answer(verdict="malformed", reason=str(error))
        if answer is None and self._asks[name] >= MAX_ASKS:
            return Answer(verdict="failed", reason="it keeps asking for what it was sent")
        return answer

    def verdicts(self, judged: Iterable[Verdict]) -> list[Verdict]:
        """One for each node asked, in name order, with its bytes. `judged` are those on the updates."""
        found = {name: Verdict(name, "missing") for name in sorted(self._nodes)}
        found |= {name: Verdict(name, answer.verdict, answer.reason) for name, answer in self.answers.items()}
        found |= {verdict.node: verdict for verdict in judged}
        return [msgspec.structs.replace(v, bytes_up=self._up[n], bytes_down=self._down[n]) for n, v in found.items()]
