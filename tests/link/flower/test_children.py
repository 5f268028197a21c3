"""The way down: a parent's `OurChildren`, with its feed, against the `Inbox` of each child."""

import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from torch import nn

from fedtier.common.aggregation.publishing import Publish
from fedtier.common.aggregation.steps import Measurements, Round, State
from fedtier.common.aggregation.verdicts import Verdict
from fedtier.common.compression.update import Weights
from fedtier.common.config.loading import load_settings
from fedtier.common.errors import MalformedError
from fedtier.common.model.architectures import build
from fedtier.common.model.model import Model
from fedtier.common.protocol.inbox import Inbox
from fedtier.common.protocol.messages import Reply, Request, RoundId, Unused, pack, unpack
from fedtier.common.protocol.own_code import OwnCode
from fedtier.common.protocol.run_setup import RunSetup, RunSetups, frozen_digest
from fedtier.common.storage.store import MemoryStore
from fedtier.common.task.examples import Examples
from fedtier.common.task.spec import TaskSpec
from fedtier.link.flower.children import OurChildren
from fedtier.link.flower.messages import answer, body_of, instruction

TASK = TaskSpec((40,), ("a", "b"))
ROWS = Examples(torch.ones(2, 40), torch.tensor([0, 1]))
# A change takes about a quarter of the model's bytes.
SETTINGS = {"model.hidden": [20], "server.density": 0.7, "server.bits": 6, "client.density": 0.1}


def seeded(shape, outputs):
    return nn.Sequential(nn.Linear(40, 20), nn.BatchNorm1d(20), nn.Linear(20, 2))


def pretrained(shape=None, outputs=None):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(5)
        return seeded(shape, outputs)


class Parent:
    """Takes random steps. Each request finds its child freshly started, with nothing but its store."""

    def __init__(self, changes=(), own=None):
        checked = load_settings(None, SETTINGS | dict(changes))
        model = Model(build(checked.model, TASK, checked.seed, own), TASK, checked.client.train)
        self.setup = RunSetup(checked, model, ROWS, ROWS.none(), frozen_digest(model))
        self.own, self.dense, self.rng = own, model.layout.wire.dense_size, torch.Generator().manual_seed(0)
        self.children, self.state = OurChildren("0123abcd", self.setup, edges=False), State(model.initial)
        self.store = MemoryStore()
        self.begin((1, 0))

    def begin(self, round_id):
        self.round_id = RoundId(*round_id)
        self.children.begin(self.round_id, self.state.weights, 1.0)

    def conclude(self, *verdicts):
        old = self.state.weights
        new = Weights(old.parameters + torch.randn(len(old.parameters), generator=self.rng) / 100, old.buffers + 1)
        round = Round(self.round_id, "parent", self.setup.settings, self.setup.model, self.state, ROWS)
        self.state, found = State(new), Measurements()
        if self.children.way_down:
            self.state, _, found = Publish(self.children.way_down)(round, self.state, {})
        self.children.conclude(verdicts, found.change, self.state.weights)

    def advance(self, rounds=1, *verdicts):
        for _ in range(rounds):
            self.conclude(*verdicts)
            self.begin((self.round_id[0] + 1, 0))

    def restart(self):
        self.children.save(self.store)
        self.children = OurChildren("0123abcd", self.setup, edges=False)
        self.children.restore(self.store)

    def request(self, name="a"):
        message = instruction(self.children.request(name), 7)
        return message, unpack(body_of(message), Request)

    def serve(self, store, name="a", own=None):
        """The requests that it takes until the child has the parent's very weights."""
        requests = []
        for _ in range(4):
            message, request = self.request(name)
            requests.append(request)
            self.order = order = Inbox(store, RunSetups(OwnCode(own or self.own))).open(request)
            reply = order if isinstance(order, Reply) else Reply(self.round_id, "abstained")
            if self.children.read(name, answer(message, pack(reply))):
                torch.testing.assert_close(vars(order.weights), vars(self.state.weights), rtol=0, atol=0)
                return requests
        pytest.fail(f"it still lacks the {reply.reason}")


def parts(requests):
    """What each request carried."""
    return [
        " ".join(
            [key for key in ("setup_message", "frozen", "model") if getattr(r, key)] + ["change"] * len(r.route.changes)
        )
        for r in requests
    ]


@pytest.mark.parametrize("own", [None, seeded, pretrained])
def test_a_first_model_that_the_child_can_build_does_not_travel_and_the_setup_travels_once(own):
    parent, store = Parent(own=own), MemoryStore()
    assert parts(parent.serve(store)) == ["setup_message"]
    parent.advance()
    assert parts(parent.serve(store)) == ["change"]
    assert torch.equal(parent.order.setup.shared.x, ROWS.x)


def test_a_first_model_that_differs_travels_once_and_shrunk():
    parent, store = Parent(own=pretrained), MemoryStore()
    requests = parent.serve(store, own=seeded)
    assert parts(requests) == ["setup_message", "model"]
    assert len(requests[1].model) < parent.dense
    parent.advance()
    assert parts(parent.serve(store, own=seeded)) == ["change"]


def test_without_compression_every_request_is_the_dense_model():
    parent, store = Parent({"server.density": 1.0, "server.bits": 32}), MemoryStore()
    for _ in range(2):
        assert [(len(r.model), r.route.changes) for r in parent.serve(store)] == [(parent.dense, ())]
        parent.advance()


@pytest.mark.parametrize(
    ("own", "first"), [(pretrained, ["setup_message"]), (seeded, ["setup_message", "frozen", "model"])]
)
def test_frozen_weights_travel_once_to_a_child_that_lacks_them_and_never_to_one_that_has_them(own, first):
    parent, store = Parent({"client.train": ["0.*"]}, pretrained), MemoryStore()
    assert parts(parent.serve(store, own=own)) == first
    parent.advance()
    assert parts(parent.serve(store, own=own)) == ["change"]
    torch.testing.assert_close(parent.order.setup.model.frozen(), parent.setup.model.frozen(), rtol=0, atol=0)


@pytest.mark.parametrize("density", [0.7, 0.8, 0.9])
def test_a_child_catches_up_by_the_changes_or_by_the_model_whichever_is_smaller(density):
    parent, store, changes, seen = Parent({"server.density": density}), MemoryStore(), 0, set()
    parent.serve(store, "present")
    for missed in range(7):
        parent.advance()
        changes += len(parent.serve(store, "present")[0].route.changes[0])
        (request,) = parent.serve(MemoryStore(), f"absent-{missed}")
        model = len(parent.children.feed.delivery(()).model)
        assert len(request.model) + sum(map(len, request.route.changes)) == min(changes, model)
        seen.add(bool(request.model))
    assert seen == {False, True}


def flipped(data):
    return data[:-4] + bytes([data[-4] ^ 1]) + data[-3:]


@pytest.mark.parametrize(
    ("key", "damage"),
    [
        ("held/lasting", flipped),
        ("held/lasting", lambda data: data[:-1]),
        ("held/lasting", lambda data: data[:-8] + b"\xff" * 8),  # not a number
        ("held/lasting", lambda data: None),
        ("held", lambda data: b"\xc1"),
        ("brief", lambda data: data[:-9]),
        ("frozen", lambda data: data[:-9]),
        ("frozen", flipped),
    ],
)
def test_what_a_child_holds_damaged_is_sent_again_once(key, damage):
    parent, store = Parent({"client.train": ["0.*"]}, pretrained), MemoryStore()
    parent.serve(store, own=seeded)
    parent.advance()
    store.put(key, damage(store[key]))
    assert parts(parent.serve(store, own=seeded))[-1].startswith("model" if "held" in key else "frozen")
    parent.advance()
    assert parts(parent.serve(store, own=seeded)) == ["change"]


def test_a_model_that_does_not_match_its_digest_is_refused():
    parent = Parent(own=pretrained)
    whole = parent.children.feed.delivery(())
    parent.advance()
    request = Request("0123abcd", (2, 0), memoryview(whole.model), False, parent.setup.for_devices)
    with pytest.raises(MalformedError, match="digest"):
        Inbox(MemoryStore(), RunSetups(OwnCode(seeded))).open(request)


def test_a_parent_hears_out_a_child_that_lost_everything():
    parent = Parent()
    parent.advance()
    parent.serve(MemoryStore())
    parent.advance()
    assert parts(parent.serve(MemoryStore())) == ["change", "setup_message change", "change change"]


@pytest.mark.parametrize(
    ("verdicts", "expected"),
    [
        (["kept"], None),
        (["rejected"], Unused((1, 0), True)),
        (["malformed", "missing"], Unused((1, 0), True)),
        (["kept", "missing", "failed"], Unused((2, 0), False)),
        (["missing", "abstained"], None),
    ],
)
def test_a_child_is_told_since_when_its_updates_went_unused_also_after_a_restart(verdicts, expected):
    parent = Parent()
    for verdict in verdicts:
        parent.advance(1, Verdict("a", verdict))
    parent.restart()
    parent.begin(parent.round_id)
    assert parent.request()[1].unused == expected


@settings(max_examples=10, phases=[Phase.generate])  # shrinking a failure would take minutes
@given(st.integers(1, 3), st.data())
def test_a_device_has_its_edges_weights_whatever_either_missed_or_lost(edge_rounds, data):
    server, edge = (Parent({"edge.rounds": edge_rounds}, seeded) for _ in range(2))
    store, device = MemoryStore(), MemoryStore()
    for _ in range(4):
        server.advance(data.draw(st.sampled_from([1, 1, 2, 6])))
        route, edge.state = server.serve(store)[-1].route, State(server.order.weights)
        edge.children.feed.follow(route.base or route.digest, route.changes, route.digest, server.order.weights)
        for edge_round in range(1, edge_rounds + 1):
            edge.begin((server.round_id[0], edge_round))
            fate = data.draw(st.sampled_from(["answers", "absent", "late", "wiped"]))
            if fate == "late":
                Inbox(device, RunSetups(OwnCode(seeded))).open(edge.request()[1])
            elif fate != "absent":
                edge.serve(device := MemoryStore() if fate == "wiped" else device)
            edge.conclude()
            if data.draw(st.booleans()):
                edge.restart()
                edge.children.feed.resume(server.order.weights)


def test_a_child_that_lacks_frozen_weights_too_large_to_send_has_failed(monkeypatch):
    parent = Parent({"client.train": ["0.*"]}, pretrained)
    lacks = pack(Reply(parent.round_id, "lacks", reason="frozen"))
    reply = answer(instruction(parent.children.request("child"), 1), lacks)
    monkeypatch.setattr("fedtier.link.flower.children.MAX_FIELD", parent.setup.frozen_size - 1)
    found = parent.children.read("child", reply)
    assert found.verdict == "failed" and "Have its model load them" in found.reason
    monkeypatch.setattr("fedtier.link.flower.children.MAX_FIELD", parent.setup.frozen_size)
    assert parent.children.read("child", reply) is None
