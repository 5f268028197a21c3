import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from fedtier.common.runtime import onednn
from fedtier.common.runtime.kernels import kernels

pytestmark = pytest.mark.skipif(not hasattr(torch.ops.mkldnn, "_linear_pointwise"), reason="PyTorch has no oneDNN")
CLOSE = {"rtol": 1e-4, "atol": 1e-3}


@pytest.fixture(autouse=True)
def calls(monkeypatch):
    """On any processor."""
    made, product = [], onednn.product
    monkeypatch.setattr(onednn, "is_faster", lambda: True)
    monkeypatch.setattr(onednn, "product", lambda *arguments: made.append(1) or product(*arguments))
    return made


@pytest.mark.parametrize(
    "right",
    [
        lambda: torch.randn(2, 130, 140),
        lambda: torch.randn(2, 140, 130).mT,
        lambda: torch.randn(2, 130, 300)[..., :280:2],
        lambda: torch.randn(1, 130, 140).expand(2, -1, -1),
    ],
)
@pytest.mark.parametrize("kept", [1.0, 0.9])
def test_products_equal_pytorchs_in_any_memory_order(right, kept, calls):
    left, right, target = torch.randn(2, 120, 200)[..., :130], right(), torch.randn(2, 120, 140)
    assert_close(kernels(left).product(left, right), left @ right, **CLOSE)
    expected = kept * target - 0.5 * left @ right
    kernels(left).add_product(target, left, right, -0.5, kept)
    assert_close(target, expected, **CLOSE)
    assert len(calls) == 4


@pytest.mark.parametrize(("bias", "frozen"), [(True, False), (False, False), (True, True)])
@pytest.mark.parametrize("shape", [(512, 192), (4, 128, 192)])
def test_linear_layers_keep_their_outputs_and_both_derivatives(bias, frozen, shape, calls):
    plain = nn.Sequential(nn.Linear(192, 200, bias), nn.ReLU(inplace=True), nn.Linear(200, 180, bias), nn.Tanh())
    plain[2].requires_grad_(not frozen)
    plain[0].weight.data.abs_().div_(10)  # no rounding can then flip a ReLU
    onednn.speed_up(quick := copy.deepcopy(plain))
    x = torch.rand(shape, requires_grad=True)

    def results(module):
        wanted = [x, *(parameter for parameter in module.parameters() if parameter.requires_grad)]
        first = torch.autograd.grad(module(x).sum(), wanted)
        (slope,) = torch.autograd.grad(module(x).sum(), x, create_graph=True)
        return module(x), first, torch.autograd.grad(slope.square().sum(), wanted)

    assert_close(results(quick), results(plain), **CLOSE)
    assert calls


def test_a_small_batch_through_a_very_wide_layer_keeps_its_gradients(calls):
    onednn.speed_up(quick := copy.deepcopy(plain := nn.Linear(8192, 128)))
    x = torch.randn(10, 8192, requires_grad=True)
    ours, theirs = (torch.autograd.grad(layer(x).square().sum(), [x, *layer.parameters()]) for layer in (quick, plain))
    assert_close(ours, theirs, **CLOSE)
    assert len(calls) == 3


def test_autocast_and_vmap_are_left_to_pytorch(calls):
    onednn.speed_up(layer := nn.Linear(192, 200))
    x = torch.randn(2, 512, 192)
    with torch.autocast("cpu", torch.bfloat16):
        assert layer(x).dtype == torch.bfloat16
    assert_close(torch.func.vmap(layer)(x), x @ layer.weight.T + layer.bias, **CLOSE)
    assert not calls
