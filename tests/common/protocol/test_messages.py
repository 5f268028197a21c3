import pytest

from fedtier.common.aggregation.verdicts import Verdict
from fedtier.common.protocol.messages import (
    Reply,
    RoundId,
    pack,
    pack_times,
    pack_verdicts,
    packed_size,
    unpack_verdicts,
)


def timed(*seconds):
    return [Verdict(f"device-{i}", "kept", seconds=taken) for i, taken in enumerate(seconds)]


def test_the_clock_changes_no_size():
    quick, slow = timed(0.0, 0.002, 0.002), timed(1234.5, 0.7, 1e8)
    assert pack_verdicts(quick) == pack_verdicts(slow)
    assert len(pack_times(quick)) == len(pack_times(slow)) == 3


def test_times_arrive_within_four_percent_from_a_millisecond_to_twelve_hours():
    sent = timed(0.0, 1e-6, 0.0137, 2.5, 40_000.0, 1e8)
    arrived = [verdict.seconds for verdict in unpack_verdicts(pack_verdicts(sent), pack_times(sent))]
    assert arrived == pytest.approx([0, 0.001, 0.0137, 2.5, 40_000, 12 * 3600], rel=0.036)


@pytest.mark.parametrize(("times", "expected"), [(b"", [0, 0]), (b"\1", [0.001, 0]), (b"\1\1\1", [0.001, 0.001])])
def test_too_few_or_too_many_times_lose_no_verdict(times, expected):
    assert [verdict.seconds for verdict in unpack_verdicts(pack_verdicts(timed(1.0, 1.0)), times)] == expected


@pytest.mark.parametrize("size", [0, 1, 255, 256, 65_535, 65_536])
def test_the_size_of_a_reply_is_known_without_packing_its_update(size):
    reply = Reply(RoundId(3, 1), "update", memoryview(bytes(size)), 600).with_metrics({"train_loss": 0.5})
    assert packed_size(reply) == len(pack(reply))
