"""What the server's and the edge's strategies have in common: ask children, and make one model of their answers."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from logging import INFO
from typing import Any, ClassVar, Literal, Self

import msgspec
import safetensors.torch
from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord
from flwr.common import log
from flwr.serverapp import Grid
from flwr.serverapp.strategy import FedAvg, Strategy
from torch import Tensor

from fedtier.common.aggregation.averaging import most_examples
from fedtier.common.aggregation.reputation import Reputations
from fedtier.common.aggregation.steps import Contribution, Round, State, Step, aggregate
from fedtier.common.aggregation.verdicts import FAILED_VALIDATION, Verdict, worded
from fedtier.common.compression.update import Weights
from fedtier.common.config.settings import Settings
from fedtier.common.errors import RunError
from fedtier.common.model.model import Model
from fedtier.common.model.tensor_file import tensor_file
from fedtier.common.protocol.messages import RoundId, mean_metrics, pack, unpack
from fedtier.common.protocol.scores import round_scores
from fedtier.common.runtime.seeds import generator
from fedtier.common.storage.content import Content
from fedtier.common.storage.store import ParentKey, Store
from fedtier.common.task.examples import Rows
from fedtier.common.task.sampling import asked
from fedtier.common.task.sums import Sums
from fedtier.common.training.job import lr_factor
from fedtier.link.flower.children import Children, OurChildren
from fedtier.link.flower.messages import NamedNodes, wait_for_nodes
from fedtier.link.flower.ordinary import OrdinaryChildren, arrays_of, tensors_of
from fedtier.link.flower.poll import Exchange, Poll
from fedtier.link.flower.secure_sums import SecureSums
from fedtier.link.flower.sums import PlainSums


@dataclass(frozen=True)
class RoundOutcome:
    verdicts: list[Verdict] = field(default_factory=list)  # on this aggregator's children
    below: list[Verdict] = field(default_factory=list)  # its edges' verdicts on their devices
    examples: int = 0  # claimed by the updates that were kept
    metrics: Mapping[str, float] = field(default_factory=dict)  # of the devices' training, as means
    scores: Sums | None = None  # of the model sent out, on the devices' steering rows


class Aggregator(Strategy):
    """A round begins in `configure_train` and ends in `aggregate_train`, whoever carries its messages."""

    tier: ClassVar[Literal["server", "edge"]] = "server"

    def __init__(
        self, name: str, settings: Settings, model: Model, held: Rows, steps: list[Step], children: Children
    ) -> None:
        self.name, self.settings, self.model, self.held = name, settings, model, held
        self.steps, self.children = steps, children
        self._sums = _sums_for(children, name)
        self.state = State(model.initial)
        self.outcome = RoundOutcome()  # of the last round
        self._evaluation: Strategy | None = None
        self._returned: ArrayRecord | None = None

    @property
    def fraction(self) -> float:
        """The share of the children that are asked in a round."""
        return self.settings.topology.fraction

    def result(self) -> Weights:
        """The model that the rounds so far have made."""
        return self.state.weights

    def round(self, round_id: RoundId, roster: Mapping[str, int], factor: float) -> Exchange[RoundOutcome]:
        """What `Strategy.start` does in a round, for carriers that may ask a child again or wait for a quorum.

        `roster` gives each child's node id by its name, and `factor` scales the learning rate. The weights stay in
        `state`, so the array records are empty. The poll reads each reply as it arrives, so none is left for the end.
        """
        config = ConfigRecord({"edge-round": round_id.edge, "lr-factor": factor})
        if self._sums:
            yield from self._sums.before_training(round_id, roster)
        self._poll.ready = list(self.configure_train(round_id.server, ArrayRecord(), config, NamedNodes(roster)))
        yield self._poll
        if self._sums:
            yield from self._sums.after_training(round_id, self._poll)
        self.aggregate_train(round_id.server, [])
        return self.outcome

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        if isinstance(grid, NamedNodes):
            round_id, nodes = RoundId(server_round, int(str(config["edge-round"]))), grid.ids
            factor = config["lr-factor"]
        else:
            self._take_over(server_round, arrays)
            present = wait_for_nodes(grid, self.settings.topology.devices or 1)
            round_id, nodes = RoundId(server_round, 0), {str(node): node for node in present}
            factor = lr_factor(self.settings, server_round)
        if isinstance(self.children, OrdinaryChildren):
            self.children.config = config
        self._round = Round(round_id, self.name, self.settings, self.model, self.state, self.held, float(str(factor)))
        rng = generator(self.settings.seed, "asked", *round_id, self.name)
        names = (self._sums.asked if self._sums else asked)(nodes, self.fraction, rng, self.state.reputations.trust)
        self.children.begin(round_id, self.state.weights, self._round.lr_factor)
        self._poll = Poll(self.children, {name: nodes[name] for name in names})
        return self._poll.requests()

    def _take_over(self, server_round: int, arrays: ArrayRecord) -> None:
        """Go on from the app's weights. Our own last result may be an average, which training does not start from."""
        if arrays is not self._returned or server_round == 1:
            weights = self.model.take_over(tensors_of(arrays, self.model))
            self.state = replace(self.state, weights=weights) if server_round > 1 else State(weights)

    def aggregate_train(self, server_round: int, replies: Iterable[Message]) -> tuple[ArrayRecord | None, MetricRecord]:
        """The next model, the means of the clients' metrics, and how many replies got each verdict."""
        self._poll.receive(replies)
        summed = self._sums.contributions(self.state.weights, self._poll) if self._sums else {}
        if isinstance(self.children, OurChildren):
            self.children.forget_requests()
        answers = dict(sorted(self._poll.answers.items()))
        most = most_examples(self.settings, self.tier)
        updates = {n: Contribution(a.update, min(a.examples, most), a.metrics) for n, a in answers.items() if a.update}
        updates |= summed
        faulty = [name for name, a in answers.items() if a.verdict == "malformed" or a.reason == FAILED_VALIDATION]
        self.state, judged, change = aggregate(self.steps, replace(self._round, faulty=faulty), updates)
        self.outcome = RoundOutcome(
            self._poll.verdicts(self._sums.on_members(judged) if self._sums else judged),
            [msgspec.structs.replace(v, edge=name) for name, answer in answers.items() for v in answer.below],
            sum(updates[verdict.node].examples for verdict in judged if verdict.verdict == "kept"),
            mean_metrics((one.examples, one.metrics) for one in updates.values()),
            round_scores({name: answer.sums for name, answer in answers.items()}, self.model.spec),
        )
        self.children.conclude(self.outcome.verdicts, change, self.state.weights)
        del self._poll, self._round  # and with them the round's updates
        if isinstance(self.children, OrdinaryChildren):
            self._explain(server_round)
            self._returned = arrays_of(self.result(), self.model)
        counts = Counter[str](verdict.verdict for verdict in self.outcome.verdicts)
        return self._returned, MetricRecord({**self.outcome.metrics, **counts})

    def _explain(self, server_round: int) -> None:
        """Log why updates were not kept, since an ordinary app writes no RUN to look that up in."""
        verdicts = self.outcome.verdicts
        for verdict in verdicts:
            if verdict.verdict != "kept":
                log(INFO, "\t> node %s was %r", verdict.node, worded(verdict.verdict, verdict.reason))
        if all(verdict.verdict in ("failed", "missing") for verdict in verdicts):
            reason = next((verdict.reason for verdict in verdicts if verdict.reason), "no answer")
            raise RunError(f"all {len(verdicts)} clients failed in round {server_round}. The first said: {reason}")

    def save(self, store: Store, *, weights: bool = True) -> None:
        """Put into `store` all that the next round depends on."""
        state = self.state
        if weights:
            more = {"velocity": state.velocity, "residual": state.residual}
            store.put(ParentKey.STATE, _saved(**vars(state.weights), **more))
        else:
            store.put(ParentKey.STATE, None)
        if state.average:
            store.put(ParentKey.AVERAGE, _saved(**vars(state.average)))
        store.put(ParentKey.CHOSEN, _saved(**vars(state.chosen)) if state.chosen else None)
        store.put(ParentKey.REPUTATIONS, pack(state.reputations))
        self.children.save(store)
        if self._sums:
            self._sums.save(store)
        for step in self.steps:
            step.save(store)

    def restore(self, store: Store) -> None:
        state = self.state
        if saved := self._loaded(store.get(ParentKey.STATE)):
            state = State(Weights(saved["parameters"], saved["buffers"]), saved.get("velocity"), saved.get("residual"))
        average, chosen = (
            Weights(**found) if (found := self._loaded(store.get(key))) else None
            for key in (ParentKey.AVERAGE, ParentKey.CHOSEN)
        )
        reputations = unpack(store.get(ParentKey.REPUTATIONS) or pack(Reputations()), Reputations)
        self.state = replace(state, average=average, chosen=chosen, reputations=reputations)
        self.children.restore(store)
        if self._sums:
            self._sums.restore(store)
        for step in self.steps:
            step.restore(store)

    def _loaded(self, saved: bytes | None) -> dict[str, Tensor]:
        tensors = safetensors.torch.load(saved) if saved else {}
        return {name: tensor if name == "buffers" else tensor.to(self.model.device) for name, tensor in tensors.items()}

    def with_evaluation(self, **arguments: Any) -> Self:
        """Also have ordinary clients evaluate each round's model, as Flower's FedAvg does given `arguments`."""
        self._evaluation = FedAvg(**{"min_evaluate_nodes": 1, "min_available_nodes": 1, **arguments})
        return self

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        return self._evaluation.configure_evaluate(server_round, arrays, config, grid) if self._evaluation else []

    def aggregate_evaluate(self, server_round: int, replies: Iterable[Message]) -> MetricRecord | None:
        return self._evaluation.aggregate_evaluate(server_round, replies) if self._evaluation else None

    def summary(self) -> None:
        log(INFO, "\t└──> steps: %s", ", ".join(type(step).__name__ for step in self.steps))


def _sums_for(children: Children, parent: str) -> PlainSums | None:
    if not isinstance(children, OurChildren) or not children.summed:
        return None
    return SecureSums(children, parent) if children.setup.settings.privacy.group > 1 else PlainSums(children)


def _saved(**tensors: Tensor | None) -> Content:
    return tensor_file({name: tensor for name, tensor in tensors.items() if tensor is not None})
