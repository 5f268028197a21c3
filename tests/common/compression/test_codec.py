import math
from contextlib import suppress

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from fedtier.common.compression.serialising import decode, encode
from fedtier.common.compression.update import Update, sparse
from fedtier.common.errors import MalformedError
from fedtier.common.model.layout import Layout
from tests.builders import network

MODULE = network(nn.BatchNorm1d(6))
LAYOUT = Layout.of(MODULE, ["*"])
BUFFERS = LAYOUT.weights(MODULE.state_dict()).buffers  # six means, six variances and a counter
FLOATS = st.floats(width=32, allow_nan=False, allow_infinity=False)


def dense(update, layout=LAYOUT):
    return update.add_to(torch.zeros(layout.size))


@st.composite
def updates(draw):
    values = torch.zeros(LAYOUT.size)
    for position, value in draw(st.dictionaries(st.integers(0, LAYOUT.size - 1), FLOATS)).items():
        values[position] = value
    if draw(st.booleans()):
        values = values.where(values != 0, 1.0)
    buffers = [draw(FLOATS)] * 6 + [abs(draw(FLOATS))] * 6 + [draw(st.integers(0, 2**53))]
    update = Update(values, None, torch.tensor(buffers, dtype=torch.float64))
    return sparse(update) if draw(st.booleans()) else update


def assert_refused_or_usable(data):
    with suppress(MalformedError):
        update = decode(data, LAYOUT)
        assert dense(update).isfinite().all()
        assert update.buffers.isfinite().all()
        assert update.buffers.shape == BUFFERS.shape
        assert update.positions is None or (update.positions.diff() > 0).all()


@given(updates())
def test_an_update_comes_back_exactly_and_never_costs_more_than_a_dense_one(update):
    data = encode(update, LAYOUT)
    back = decode(data, LAYOUT)
    assert torch.equal(dense(back), dense(update))
    assert torch.equal(back.buffers, update.buffers)
    assert len(data) <= len(encode(Update(dense(update), None, update.buffers), LAYOUT))


@given(updates(), st.lists(st.tuples(st.integers(-40, 12), st.integers(1, 255)), max_size=4), st.binary(max_size=4))
def test_garbled_bytes_are_refused_or_give_a_usable_update(update, flips, tail):
    data = bytearray(encode(update, LAYOUT))
    for place, mask in flips:  # the header at the front, and the positions at the back
        data[place] ^= mask
    assert_refused_or_usable(bytes(data) + tail)


@given(st.integers(0, 80), st.binary(max_size=200))
def test_arbitrary_bytes_after_a_true_beginning_are_refused_or_give_a_usable_update(kept, rest):
    update = Update(torch.ones(2), torch.tensor([3, 40]), BUFFERS)
    assert_refused_or_usable(encode(update, LAYOUT)[:kept] + rest)


@given(updates(), st.integers(0))
def test_an_update_cut_short_is_refused(update, cut):
    data = encode(update, LAYOUT)
    with pytest.raises(MalformedError):
        decode(data[: cut % len(data)], LAYOUT)


@pytest.mark.parametrize(
    ("update", "reason"),
    [
        (Update(torch.tensor([math.nan]), torch.tensor([0]), BUFFERS), "not finite"),
        (Update(torch.full((LAYOUT.size,), math.inf), None, BUFFERS), "not finite"),
        (Update(torch.ones(1), torch.tensor([LAYOUT.size]), BUFFERS), "range"),
        (Update(torch.ones(1), torch.tensor([0]), -BUFFERS), "negative"),
    ],
)
def test_an_update_that_cannot_be_computed_with_is_refused(update, reason):
    with pytest.raises(MalformedError, match=reason):
        decode(encode(update, LAYOUT), LAYOUT)


def test_an_update_for_another_shape_of_the_same_size_is_refused():
    wide, tall = (Layout.of(nn.Linear(*shape, bias=False), ["*"]) for shape in [(2, 3), (3, 2)])
    with pytest.raises(MalformedError, match="shapes"):
        decode(encode(Update(torch.ones(6), None, BUFFERS[:0]), wide), tall)


@pytest.mark.parametrize("density", [0.001, 0.01, 0.1, 0.5])
def test_a_sparse_update_costs_its_values_and_little_over_the_entropy_of_its_positions(density):
    layout = Layout.of(nn.Linear(500, 400, bias=False), ["*"])
    count = round(density * layout.size)
    positions = np.sort(np.random.default_rng(0).choice(layout.size, count, replace=False))
    data = encode(Update(torch.ones(count), torch.from_numpy(positions), BUFFERS[:0]), layout)
    entropy = -layout.size * (density * math.log2(density) + (1 - density) * math.log2(1 - density)) / 8
    assert len(data) <= 4 * count + 1.1 * entropy + 32
    assert decode(data, layout).positions.tolist() == positions.tolist()
