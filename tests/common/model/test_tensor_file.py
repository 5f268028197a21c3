import numpy as np
import safetensors.numpy
import safetensors.torch
import torch

from fedtier.common.model.tensor_file import tensor_file
from tests.large import allocated

METADATA = {"fedtier": '{"näme":"a\\b\n\x01\x7f/\u2028😀"}'}


def test_the_bytes_are_those_that_the_library_writes():
    types = [torch.bool, torch.uint8, torch.int16, torch.int64, torch.half, torch.bfloat16, torch.float, torch.double]
    shapes = [(), (0,), (3,), (2, 0, 2), (2, 5)]
    tensors = {f'{i * 7 % 8}."é{s}': (9 * torch.rand(s)).to(t) for i, t in enumerate(types) for s in shapes}
    arrays = {name: tensor.numpy() for name, tensor in tensors.items() if tensor.dtype != torch.bfloat16}
    for metadata in (None, METADATA):
        assert tensor_file(tensors, metadata) == safetensors.torch.save(tensors, metadata)
        assert tensor_file(arrays, metadata) == safetensors.numpy.save(arrays, metadata)
    assert safetensors.numpy.load(tensor_file({})) == {}


def test_tensors_may_be_tied_or_transposed():
    one = torch.arange(6.0).reshape(2, 3)
    found = safetensors.torch.load(tensor_file({"a": one, "b": one, "c": one.T}))
    assert found["a"].equal(one) and found["b"].equal(one) and found["c"].equal(one.T)


def test_a_large_tensor_is_not_copied(scaled_down):
    arrays = {"large": np.arange(1 << 19, dtype=np.float32).reshape(8, -1), "small": np.ones(3)}
    content, peak = allocated(lambda: tensor_file(arrays))
    assert peak < arrays["large"].nbytes / 10 and bytes(content) == safetensors.numpy.save(arrays)
