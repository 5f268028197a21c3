import numpy as np
import pytest

from fedtier.common.errors import InputError
from fedtier.common.storage.blocks import BLOCK_ROWS, Stored, packed, read_block, unpacked


def test_every_number_comes_back_as_it_was():
    rng = np.random.default_rng(0)
    decimals = rng.normal(size=BLOCK_ROWS).round(2)
    one_longer, gaps = decimals.copy(), np.where(decimals > 1, np.nan, decimals)
    one_longer[5] = 0.12345
    extremes = np.resize([1e308, -1e308, 5e-324, np.inf, 2.0**53, np.nan], BLOCK_ROWS)
    wide = np.resize([2.0**52 - 1, 1 - 2.0**52, 0], BLOCK_ROWS)
    values = np.array([decimals, one_longer, gaps, extremes, wide, rng.normal(size=BLOCK_ROWS), gaps * np.nan])
    for some in (values, values[:, :1], np.asfortranarray(values)):
        np.testing.assert_array_equal(unpacked(packed(some)), some)


def test_a_reading_of_three_digits_takes_under_two_bytes():
    assert len(packed(np.random.default_rng(0).integers(1000, size=(4, BLOCK_ROWS)) / 10)) < 2 * 4 * BLOCK_ROWS


def test_stored_blocks_are_indexed_and_searched_as_an_array(tmp_path):
    values, spans = np.arange(2500.0) // 3, []
    with (path := tmp_path / "blocks").open("wb") as file:
        for at in range(0, len(values), BLOCK_ROWS):
            spans.append((file.tell(), file.write(packed(values[None, at : at + BLOCK_ROWS]))))
    stored = Stored(path, spans, len(values), lambda found: found[0])
    rows = np.array([2499, 0, 1024, -1])
    for index in (7, rows, rows.reshape(2, 2), (rows, None), slice(1000, 9000), rows[:0]):
        np.testing.assert_array_equal(stored[index], values[index], strict=True)
    assert stored.last_until(np.array([-1, 0, 341, 341.5, 9e9]), values[::BLOCK_ROWS]).tolist() == [
        -1,
        2,
        1025,
        1025,
        2499,
    ]

    path.write_bytes(path.read_bytes()[:-2] + b"\0\0")
    with pytest.raises(InputError, match="was damaged or removed"):
        read_block(path, spans[-1])
