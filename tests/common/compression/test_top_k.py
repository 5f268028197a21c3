from contextlib import suppress

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from fedtier.common.compression.serialising import decode, decode_weights, encode_weights, shrink
from fedtier.common.compression.top_k import Rate, compress, most_bytes, quantise, rate_of, top_k
from fedtier.common.compression.update import Update, Weights
from fedtier.common.config.settings import Sender
from fedtier.common.errors import MalformedError
from fedtier.common.model.layout import Layout
from fedtier.common.protocol.messages import Reply, pack

LAYOUT = Layout.of(nn.Sequential(nn.Linear(300, 4), nn.BatchNorm1d(4)), ["*"])  # 1,200 weights, then three times 4
BUFFERS = torch.tensor([0.1, -7, 3e-9, 0, 1, 2, 3, 1e9, 2**24]).double() + torch.eye(9)[8]
BITS = st.sampled_from([1, 2, 3, 4, 5, 6, 7, 8, 32])
SEEDS = st.integers(0, 1000)


def plain(size):
    return Layout.of(nn.Linear(size, 1, bias=False), ["*"])


def compressed(update, layout, rate):
    return compress([update], layout, rate)[0][0]


def dense(data, layout=LAYOUT):
    return decode(data, layout).add_to(torch.zeros(layout.size))


@st.composite
def updates(draw):
    """Of any scale, with zeros scattered or in one run, which is the worst case for the positions."""
    rng = np.random.default_rng(draw(SEEDS))
    values = rng.normal(size=LAYOUT.size) * 10.0 ** draw(st.integers(-44, 37))
    values[rng.random(LAYOUT.size) < draw(st.sampled_from([0, 0.5, 0.99]))] = 0
    values[: draw(st.integers(0, LAYOUT.size))] = 0
    return Update(torch.tensor(values, dtype=torch.float32), None, BUFFERS)


@pytest.mark.parametrize(("k", "expected"), [(0, []), (1, [3]), (2, [1, 3]), (3, [1, 3, 4]), (5, [0, 1, 3, 4])])
def test_top_k_takes_the_largest_with_ties_to_the_first_and_no_zeros(k, expected):
    assert top_k(np.float32([[1, 2, 0, 5, 2]]), k).tolist() == expected


@given(SEEDS, st.integers(1, 20_000), st.sampled_from([2, 50, 10**6]), st.sampled_from([0, 1e9]), st.integers(1, 20))
def test_top_k_agrees_with_a_full_sort_even_if_its_sample_misleads(seed, k, distinct, factor, period):
    sizes = np.random.default_rng(seed).integers(0, distinct, 20_000).astype(np.float32)
    sizes[::period] *= factor
    order = np.argsort(-sizes, kind="stable")[:k]
    assert np.array_equal(top_k(sizes[None], k), np.sort(order[sizes[order] > 0]))


@pytest.mark.parametrize("copies", [1, 30_000])
def test_a_level_is_the_mean_of_a_geometric_bin(copies):
    levels, bins = quantise(np.float32([1, 16, 3, 6] * copies), np.array([4 * copies]), 2)  # the bins meet at 4
    assert (levels.tolist(), bins.tolist()) == ([[2, 11]], [0, 1, 0, 1] * copies)


@pytest.mark.parametrize(
    ("bits", "expected"), [(32, [1, -16, 0, -3, 6]), (2, [2, -11, 0, -2, 11]), (1, [6.5, -6.5, 0, -6.5, 6.5])]
)
def test_the_largest_entries_travel_with_their_signs(bits, expected):
    values = torch.tensor([1, -16, 0.5, -3, 6] + [0.25] * 15)
    data = compressed(Update(values, None, BUFFERS[:0]), plain(20), Rate(4, bits, 0))
    assert dense(data, plain(20)).tolist() == expected + [0] * 15


def test_small_tensors_and_buffers_travel_exactly_however_small_their_values():
    values = torch.randn(LAYOUT.size, generator=torch.Generator().manual_seed(0))
    values[1200:] *= 1e-6
    data = compressed(Update(values, None, BUFFERS), LAYOUT, rate_of(Sender(density=0.1, bits=1), LAYOUT))
    assert torch.equal(dense(data)[1200:], values[1200:])
    assert torch.equal(decode(data, LAYOUT).buffers, BUFFERS)
    assert dense(data).count_nonzero() == 122


@pytest.mark.parametrize(
    ("size", "expected"),
    [
        (10**6, Rate(10_000, 2, 0)),
        (65_536, Rate(656, 2, 0)),
        (50_000, Rate(655, 4, 0)),
        (32_769, Rate(1000, 6, 0)),
        (32_000, Rate(1000, 6, 0)),
        (5000, Rate(1000, 6, 0)),
        (500, Rate(500, 6, 0)),
        (50, None),
    ],
)
def test_the_smaller_a_model_the_less_it_is_compressed(size, expected):
    assert rate_of(Sender(density=0.01, bits=2, least=1000), plain(size)) == expected


@given(updates(), st.floats(1e-4, 1), BITS)
def test_compression_never_adds_bytes_or_error(update, density, bits):
    rate = rate_of(Sender(density=density, bits=bits), LAYOUT) or Rate(LAYOUT.size, 32, 0)
    data = compressed(update, LAYOUT, rate)
    assert len(data) <= LAYOUT.wire.dense_size
    assert (update.values.double() - dense(data)).norm() <= update.values.double().norm()
    assert (dense(data).sign() * update.values.sign() >= 0).all()


@given(updates(), st.integers(0, 400) | st.integers(0, 6000), BITS)
def test_a_whole_reply_never_exceeds_the_budget(update, spare, bits):
    budget = most_bytes(Rate(1, bits, 0), LAYOUT) + spare
    data = compressed(update, LAYOUT, rate_of(Sender(bits=bits), LAYOUT, budget))
    assert len(pack(Reply((10**9, 10**9), "update", memoryview(data), 10**9))) <= budget


@pytest.mark.parametrize("budget", [2000, 20_000])
def test_a_budget_is_nearly_used_up(budget):
    layout, values = plain(200_000), torch.randn(200_000, generator=torch.Generator().manual_seed(0))
    data = compressed(Update(values, None, BUFFERS[:0]), layout, rate_of(Sender(bits=2), layout, budget))
    assert 0.9 * budget < len(data) <= budget


def test_a_sum_that_overflowed_still_gives_a_well_formed_update():
    values = torch.tensor([3e38] + [1.0] * 19) * 2
    assert dense(compressed(Update(values, None, BUFFERS[:0]), plain(20), Rate(2, 2, 0)), plain(20))[0] > 3e38


@given(updates(), BITS, st.lists(st.tuples(st.integers(4, 10) | st.integers(), st.integers(1, 255)), max_size=3))
def test_a_garbled_compressed_update_is_refused_or_usable(update, bits, flips):
    data = bytearray(compressed(update, LAYOUT, Rate(100, bits, 2)))
    for place, mask in flips:
        data[place % len(data)] ^= mask
    with suppress(MalformedError):
        back = decode(data, LAYOUT)
        assert back.values.isfinite().all()
        assert len(set(back.positions.tolist()) & set(range(LAYOUT.size))) == len(back.values)


@given(updates(), st.integers(0))
def test_a_shrunk_model_comes_back_bit_for_bit_and_a_part_of_one_is_refused(update, cut):
    encoded = encode_weights(Weights(update.values, BUFFERS), LAYOUT)
    shrunk = shrink(encoded)
    assert len(shrunk) <= len(encoded)
    assert encode_weights(decode_weights(shrunk, LAYOUT), LAYOUT) == encoded
    with pytest.raises(MalformedError):
        decode_weights(shrunk[: cut % len(shrunk)], LAYOUT)


@pytest.mark.parametrize(("dtype", "share"), [(torch.float32, 0.86), (torch.bfloat16, 0.4)])
def test_shrinking_saves_most_of_the_exponents_and_the_bits_that_were_never_used(dtype, share):
    values = torch.randn(200_000, generator=torch.Generator().manual_seed(0)).to(dtype).float()
    assert len(shrink(encode_weights(Weights(values, BUFFERS[:0]), plain(200_000)))) < share * 800_000


@given(st.lists(updates(), min_size=2, max_size=4), BITS, st.integers(12, LAYOUT.size))
def test_updates_compressed_together_travel_as_they_would_alone_and_are_known_as_they_arrive(some, bits, entries):
    rate = Rate(entries, bits, 2)
    for update, (data, read) in zip(some, compress(some, LAYOUT, rate), strict=True):
        assert data == compressed(update, LAYOUT, rate)
        assert torch.equal(read.add_to(torch.zeros(LAYOUT.size)), dense(data))
