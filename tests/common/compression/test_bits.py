import math
from contextlib import suppress

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedtier.common.compression.bits import decode_positions, encode_positions, pack_fixed, positions_size, unpack_fixed
from fedtier.common.errors import MalformedError


def test_numbers_travel_a_plane_at_a_time_with_no_padding_between():
    assert pack_fixed(np.array([1, 2, 3]), 2) == bytes([0b101_011_00])


def test_positions_are_the_low_bits_of_their_gaps_and_then_the_rest_in_unary():
    # Two of 12 get two low bits. The gaps are 1 = 0·4 + 1 and 6 = 1·4 + 2.
    assert encode_positions(np.array([1, 8]), 12) == bytes([0b10_01_0000, 0b1_01_00000])


@given(st.integers(1, 40), st.data())
def test_numbers_of_any_width_come_back(width, data):
    numbers = data.draw(st.lists(st.integers(0, 2**width - 1)))
    assert unpack_fixed(pack_fixed(np.array(numbers, np.int64), width), len(numbers), width).tolist() == numbers


@given(st.integers(1, 50) | st.integers(1, 2**40), st.data())
def test_any_positions_come_back_within_their_bound(size, data):
    positions = sorted(data.draw(st.sets(st.integers(0, size - 1))))
    encoded = encode_positions(np.array(positions, np.int64), size)
    assert decode_positions(encoded, len(positions), size).tolist() == positions
    assert len(encoded) <= positions_size(len(positions), size)


@pytest.mark.parametrize("size", [1, 9, 1000, 20_011])
def test_fewer_positions_never_have_a_higher_bound(size):
    bounds = [positions_size(count, size) for count in range(size + 1)]
    assert bounds == sorted(bounds)


@pytest.mark.parametrize("density", [0.001, 0.009, 0.025, 0.06, 0.16, 0.25, 0.33, 0.4])
def test_random_positions_cost_within_five_percent_of_their_entropy(density):
    size, count = 200_000, round(200_000 * density)
    positions = np.sort(np.random.default_rng(0).choice(size, count, replace=False))
    entropy = (math.lgamma(size + 1) - math.lgamma(count + 1) - math.lgamma(size - count + 1)) / math.log(2)
    assert 8 * len(encode_positions(positions, size)) < 1.05 * entropy


@given(st.binary(max_size=12), st.integers(0, 6), st.integers(1, 300))
def test_arbitrary_bytes_are_refused_or_give_ascending_positions_in_range(data, count, size):
    with suppress(MalformedError):
        positions = decode_positions(data, count, size).tolist()
        assert positions == sorted(set(positions) & set(range(size)))
        assert len(positions) == count
