import pytest
import torch
from torch import nn

from fedtier.common.runtime import dropout


def quick(*arguments):
    dropout.speed_up(layer := nn.Dropout(*arguments))
    return layer


@pytest.mark.parametrize("inplace", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
@pytest.mark.parametrize(
    "arranged",
    [
        lambda x: x,
        lambda x: x.contiguous(memory_format=torch.channels_last),
        lambda x: x.transpose(0, 2),
        lambda x: x[..., ::2],
    ],
)
def test_each_entry_is_dropped_with_its_probability_and_the_others_are_scaled(arranged, dtype, inplace):
    x = arranged(torch.ones(15, 15, 15, 15, dtype=dtype)).requires_grad_()
    with dropout.seeded(0):
        found = quick(0.75, inplace)(given := x * 1) if inplace else quick(0.75)(given := x)
    assert (found is given) == inplace and found.dtype == dtype and found.unique().tolist() == [0, 4]
    assert (found == 0).float().mean().item() == pytest.approx(0.75, abs=0.01)
    assert torch.equal(torch.autograd.grad(found.sum(), x)[0], found)


def test_masks_follow_the_seed_and_leave_pytorchs_generator_alone():
    def masks(seed):
        with dropout.seeded(seed):
            return [layer(torch.ones(99)).tolist() for _ in range(2)]

    layer, before = quick(), torch.get_rng_state()
    first, second = masks(1)
    assert [first, second] == masks(1) != masks(2) and first != second
    assert torch.equal(torch.get_rng_state(), before)


def test_without_a_seed_or_anything_to_draw_the_layer_is_pytorchs():
    x = torch.rand(50)
    torch.manual_seed(0)
    expected = nn.Dropout()(x)
    torch.manual_seed(0)
    assert torch.equal(quick()(x), expected)
    with dropout.seeded(0):
        assert torch.equal(quick().eval()(x), x) and torch.equal(quick(0.0)(x), x) and not quick(1.0)(x).any()
        assert not dropout.has_drawn()
