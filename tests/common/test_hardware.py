"""No GPU is needed: a stand-in keeps its tensors apart from the CPU's, and refuses to mix them as CUDA does."""

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.data import TensorDataset

import fedtier
from fedtier.common import hardware, model, threads
from fedtier.common.architectures import cnn, mlp
from fedtier.common.seeds import Stream

ELSEWHERE, aten = torch.device("meta"), torch.ops.aten
SHAPE = (1, 8, 8)


class Far(torch.Tensor):
    def __new__(cls, near):
        far = cls._make_wrapper_subclass(
            cls, near.shape, near.stride(), near.storage_offset(), dtype=near.dtype, device=ELSEWHERE
        )
        far.near = near
        return far

    @classmethod
    def __torch_dispatch__(cls, function, types, arguments=(), named=None):
        raise AssertionError(f"{function} ran on a thread of its own")


class Accelerator(TorchDispatchMode):
    products = 0

    def __torch_dispatch__(self, function, types, arguments=(), named=None):
        named = dict(named or {})
        fused = function.overloadpacket is aten._fused_adam_  # its kernel reads even scalars on the GPU
        tensors = [leaf for leaf in tree_leaves((arguments, named)) if isinstance(leaf, torch.Tensor)]
        far = [isinstance(t, Far) for t in tensors if t.dim() or fused or isinstance(t, Far)]
        if function is not aten.copy_.default:
            assert len(set(far)) < 2, f"{function} mixes devices"
        target = named.get("device") or (ELSEWHERE if any(far[:1]) else hardware.CPU)
        if not any(far) and target != ELSEWHERE:
            return function(*arguments, **named)
        self.products += function in (aten.bmm.default, aten.addmm.default)
        near, near_named = tree_map_only(Far, lambda t: t.near, (arguments, named))
        result = function(*near, **near_named | ({"device": hardware.CPU} if "device" in named else {}))
        if target != ELSEWHERE:
            return result
        return return_and_correct_aliasing(function, arguments, named, tree_map_only(torch.Tensor, Far, result))


def own(*middle):
    return nn.Sequential(nn.Flatten(), nn.Linear(64, 6), *middle, nn.Tanh(), nn.Linear(6, 2))


@pytest.mark.parametrize(
    ("make", "settings"),
    [
        (lambda: mlp(SHAPE, 2, (6,)), {}),
        (lambda: cnn(SHAPE, 2, (6,)), {"client.momentum": 0.5}),
        (own, {"client.train": ["3.*"], "client.l1_once": False}),
        (lambda: own(nn.BatchNorm1d(6), nn.Dropout(0.2)), {}),
    ],
    ids=["mlp", "cnn", "mapped and partly frozen", "one at a time"],
)
def test_every_tier_works_on_an_accelerator_and_ends_with_the_model_of_the_cpu(tmp_path, monkeypatch, make, settings):
    with Stream(0):
        module, y = make(), torch.arange(96) % 2
        rows = TensorDataset(torch.randn(96, *SHAPE) + y.view(-1, 1, 1, 1), y)
    settings |= {"topology.edges": 2, "topology.devices": 4, "server.rounds": 1, "edge.rounds": 1, "data.public": 32}
    settings |= {"client.steps": 2, "edge.steps": 1} | {f"{tier}.bits": 32 for tier in ("client", "edge", "server")}
    monkeypatch.setattr("fedtier.common.references.steps_for", lambda *_: 2)
    monkeypatch.setattr(model, "processor", lambda: hardware.CPU)
    expected = fedtier.simulate(module, rows, rows, settings=settings, out=tmp_path / "cpu", progress=False)
    for home in (model, threads):
        monkeypatch.setattr(home, "processor", lambda: ELSEWHERE)
    with Accelerator() as accelerator:
        found = fedtier.simulate(module, rows, rows, settings=settings, out=tmp_path / "far", progress=False)
    assert accelerator.products
    torch.testing.assert_close(found.state_dict(), expected.state_dict())


@pytest.mark.parametrize(("present", "kind"), [(True, "cuda"), (False, "cpu")])
def test_cuda_is_chosen_when_present(monkeypatch, present, kind):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: present)
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", False)
    assert hardware.processor.__wrapped__().type == kind
