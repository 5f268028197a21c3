import contextlib

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from fedtier.common.errors import MalformedError
from fedtier.common.task.trees import decode_tree, encode_tree

ROW = {
    "tensors": (torch.ones(2, 3).T.bfloat16(), torch.tensor(True), torch.empty(0, 2), torch.arange(6)[::2]),
    "numpy": [np.arange(6, dtype=np.int16).reshape(2, 3).T, np.float64(2.5)],
    7: [None, True, -3, 0.5, "tensor", b"\0", ["list", []]],
}


def test_a_row_comes_back_with_its_types():
    assert repr(decode_tree(encode_tree(ROW))) == repr(ROW)


@pytest.mark.parametrize("mode", ["L", "RGB", "1", "P"])
def test_an_image_comes_back_with_its_colours(mode):
    image = Image.fromarray(np.arange(45, dtype=np.uint8).reshape(3, 5, 3) * 5).convert(mode)
    assert decode_tree(encode_tree(image)).convert("RGB").tobytes() == image.convert("RGB").tobytes()


@pytest.mark.parametrize("value", [object(), np.array([print]), {"f": len}])
def test_what_only_a_pickle_could_carry_is_refused(value):
    with pytest.raises(TypeError):
        encode_tree(value)


@given(st.data())
def test_damage_is_either_refused_or_still_data(data):
    encoded = bytearray(encode_tree(ROW))
    encoded[data.draw(st.integers(0, len(encoded) - 1))] = data.draw(st.integers(0, 255))
    with contextlib.suppress(MalformedError):
        assert encode_tree(decode_tree(bytes(encoded)))
