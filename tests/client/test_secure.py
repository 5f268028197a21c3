"""What a device does against a parent that cheats in a secure sum."""

import itertools
import json

import pytest
from msgspec.structs import replace

from fedtier.client.secure import SumParticipant
from fedtier.common.compression.bits import unpack_fixed
from fedtier.common.compression.serialising import encode_weights
from fedtier.common.compression.update import Weights
from fedtier.common.errors import UnfitError
from fedtier.common.privacy.secure.messages import Advert, Confirm, Mask, Share, Terms, Unmask, question_in
from fedtier.common.protocol.messages import RoundId, pack, squeeze, unpack, unsqueeze
from fedtier.common.protocol.run_setup import RunSetups, SetupMessage
from fedtier.common.storage.store import MemoryStore
from fedtier.link.pki.authority import Authority
from fedtier.link.pki.signing import enrolled_signer
from tests.summing import STEPS, Summing, dropping, signer_in, step_of


@pytest.fixture
def fleet(tmp_path):
    return Summing(tmp_path, 4, 4)


def asked_again(fleet, name, step, question):
    """The device's reply, in the round that is under way, to a question of the parent's own making."""
    return fleet.ask(name, replace(fleet.said(step)[name][0], question=pack(question)))


def stop_at(fleet, step):
    """Run a round until that step is asked, and let no device hear it."""
    held = {}

    def wire(name, request, ask):
        return held.update({name: request}) if step_of(request) == step else ask(request)

    fleet.round(1, wire)
    return lambda name, question: fleet.ask(name, replace(held[name], question=pack(question))), held


def other_model(fleet, request):
    weights = fleet.setup.model.initial
    changed = encode_weights(Weights(weights.parameters * 0, weights.buffers), fleet.setup.model.layout)
    fleet._setups = RunSetups()  # devices share no memory, so the digest that the parent names may be a lie
    return replace(request, model=memoryview(changed))


def other_settings(fleet, request):
    message = unpack(unsqueeze(request.setup_message), SetupMessage)
    settings = json.dumps(json.loads(message.settings) | {"seed": 5})
    return replace(request, setup_message=squeeze(pack(replace(message, settings=settings))))


@pytest.mark.parametrize(
    "change",
    [
        other_model,
        other_settings,
        lambda fleet, request: replace(request, lr_factor=0.0),
        lambda fleet, request: replace(request, run="4567cdef"),
        lambda fleet, request: replace(request, question=pack(Terms(tuple(fleet.names), 12345))),
        lambda fleet, request: replace(request, question=pack(replace(unpack(request.question, Terms), hint=b"x"))),
    ],
)
def test_no_vector_leaves_if_one_member_is_told_something_else(fleet, change):
    def wire(name, request, ask):
        if name != "d03" or request.query:
            return ask(request)
        advert = unpack((reply := ask(change(fleet, request))).update, Advert)
        usual = unpack(fleet.said("train")["d00"][1].update, Advert).context
        return replace(reply, update=memoryview(pack(replace(advert, context=usual))))

    assert fleet.round(1, wire) == []
    assert all("d03 are not signed" in fleet.said("Share")[name][1].reason for name in fleet.names[:3])
    assert len(fleet.said("Share")) == 4 and not fleet.said("Mask")


@pytest.mark.parametrize("kind", ["another fleet", "an edge", "another member", "expired"])
def test_only_the_named_device_of_this_fleet_counts(fleet, tmp_path, kind):
    authority = Authority.generate() if kind == "another fleet" else fleet.authority
    name, role = "d02" if kind == "another member" else "d03", "edge" if kind == "an edge" else "client"
    credentials = signer_in(tmp_path, authority, name, role, days=-0.5 if kind == "expired" else 1)
    forged = enrolled_signer(type(credentials)(**vars(credentials) | {"parents": authority._certificates()}))
    fleet.signers["d03"] = type(forged)(**vars(forged) | {"name": "d03"})
    assert fleet.round(1) == []
    assert all("d03 are not signed" in fleet.said("Share")[name][1].reason for name in fleet.names[:3])


@pytest.mark.parametrize(
    ("group", "reason"),
    [
        (("d00", "d01", "d02"), "smaller"),
        (("d00", "d01", "d01", "d02"), "once"),
        (("d01", "d02", "d03", "x"), "does not name it"),
        (("d00", "d01", "d02", "x"), "another group"),
    ],
)
def test_a_device_keeps_to_its_group(fleet, group, reason):
    fleet.round(1)
    request = replace(fleet.said("train")["d00"][0], round_id=RoundId(2), question=pack(Terms(group)))
    assert reason in fleet.ask("d00", request).reason


def test_a_round_cannot_be_opened_twice_over_different_members(fleet):
    assert fleet.round(1) == [fleet.total(fleet.names)]
    for step in STEPS[:3]:
        fleet.restart()
        assert fleet.round(1, dropping(["d03"], step)) == []
    assert fleet.round(2) == [fleet.total(fleet.names)]
    fleet.restart()
    assert fleet.round(1) == []


def test_a_masked_vector_is_unlike_the_vector_and_unlike_the_last(fleet):
    seen = [fleet.vectors["d00"] % 2**22]
    for number in (1, 2):
        fleet.round(number)
        seen.append(unpack_fixed(fleet.said("Mask")["d00"][1].sums, 50, 22))
    assert all((one == other).sum() < 3 for one, other in itertools.combinations(seen, 2))


def test_too_few_members_are_refused_at_every_step(tmp_path):
    for step, fewer in {
        "Share": lambda q: Share({place: q.adverts[place] for place in (0, 1)}),
        "Mask": lambda q: Mask({1: q.boxes[1]}),
        "Confirm": lambda q: Confirm((0, 1)),
        "Unmask": lambda q: Unmask({place: q.signatures[place] for place in (0, 1)}),
    }.items():
        ask, held = stop_at(Summing(tmp_path, 4, 4), step)
        reply = ask("d00", fewer(question_in(held["d00"].question)))
        assert (reply.kind, reply.sums) == ("abstained", None)


def test_no_member_counts_twice(tmp_path):
    for step, doubled in {
        "Share": lambda q: Share({0: q.adverts[0], 1: q.adverts[1], 2: q.adverts[1]}),
        "Mask": lambda q: Mask({1: q.boxes[1], 2: q.boxes[1]}),
        "Confirm": lambda q: Confirm((0, 1, 1)),
        "Unmask": lambda q: Unmask(dict.fromkeys(range(4), q.signatures[1])),
    }.items():
        ask, held = stop_at(Summing(tmp_path, 4, 4), step)
        assert ask("d00", doubled(question_in(held["d00"].question))).kind == "abstained"


def test_no_two_stories_of_a_drop_out_both_get_shares(tmp_path):
    """The parent has all four vectors, and tells some of the members that d03 has dropped out."""
    stories = (0, 1, 2, 3), (0, 1, 2)
    for told in itertools.product(stories, repeat=3):
        fleet = Summing(tmp_path, 4, 4)
        ask, _ = stop_at(fleet, "Confirm")
        heard = dict(zip(fleet.names, (*told, stories[0]), strict=True))
        signatures = {i: unpack(ask(name, Confirm(heard[name])).sums, bytes) for i, name in enumerate(fleet.names)}
        assert all(ask(name, Confirm(stories[heard[name] == stories[0]])).sums is None for name in fleet.names)
        opened = {heard[name] for name in fleet.names if ask(name, Unmask(signatures)).sums}
        assert opened == {story for story in stories if list(heard.values()).count(story) >= 3}


def test_a_second_set_of_members_gets_no_second_masked_vector(fleet):
    fleet.round(1)
    request, reply = fleet.said("Mask")["d00"]
    boxes = question_in(request.question).boxes
    assert fleet.ask("d00", request) == reply
    assert asked_again(fleet, "d00", "Mask", Mask({1: boxes[1], 2: boxes[2]})).sums is None


def test_keys_and_seeds_are_never_drawn_from_the_runs_seed(fleet):
    adverts = []
    for _ in range(2):
        fleet.stores = {name: MemoryStore() for name in fleet.names}
        fleet.restart()
        fleet.round(1)
        adverts.append(unpack(fleet.said("train")["d00"][1].update, Advert))
    assert adverts[0].mask_key != adverts[1].mask_key


def test_a_device_without_a_certificate_refuses(fleet):
    fleet.round(1)
    with pytest.raises(UnfitError, match="without --insecure"):
        SumParticipant(MemoryStore()).step(fleet.said("RollCall")["d00"][0])
