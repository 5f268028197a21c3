"""Most need no GPU: a stand-in keeps its tensors apart from the CPU's, and refuses to mix them as CUDA does."""

import os
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.data import TensorDataset

import fedtier
from fedtier.common.model import model
from fedtier.common.model.architectures import cnn, mlp
from fedtier.common.model.saved import load_saved
from fedtier.common.runtime import hardware, threads
from fedtier.common.runtime.seeds import Stream

NEAR, ELSEWHERE, aten = torch.device("cpu"), torch.device("meta"), torch.ops.aten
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
        target = named.get("device") or (ELSEWHERE if any(far[:1]) else NEAR)
        if not any(far) and target != ELSEWHERE:
            return function(*arguments, **named)
        self.products += function in (aten.bmm.default, aten.addmm.default)
        near, near_named = tree_map_only(Far, lambda t: t.near, (arguments, named))
        result = function(*near, **near_named | ({"device": NEAR} if "device" in named else {}))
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
        (own, {"client.train": ["3.*"], "client.l1": 1e-5}),
        (lambda: own(nn.BatchNorm1d(6), nn.AlphaDropout(0.2)), {}),
    ],
    ids=["mlp", "cnn", "mapped and partly frozen", "one at a time"],
)
def test_every_tier_works_on_an_accelerator_and_ends_with_the_model_of_the_cpu(tmp_path, monkeypatch, make, settings):
    with Stream(0):
        module, y = make(), torch.arange(96) % 2
        rows = TensorDataset(torch.randn(96, *SHAPE) + y.view(-1, 1, 1, 1), y)
    settings |= {"topology.edges": 2, "topology.devices": 4, "server.rounds": 1, "edge.rounds": 1, "data.public": 32}
    settings |= {"client.steps": 2, "edge.steps": 1} | {f"{tier}.bits": 32 for tier in ("client", "edge", "server")}
    monkeypatch.setattr("fedtier.common.training.baselines.steps_for", lambda *_: 2)
    monkeypatch.setattr(model, "processor", lambda: hardware.CPU)
    for optimizer in ("sgd", "adam"):  # they know no device of the stand-in's type
        monkeypatch.setattr(sys.modules[f"torch.optim.{optimizer}"], "_device_dtype_check_for_fused", lambda _: None)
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
    monkeypatch.setattr(hardware, "_try_kernels", lambda _: None)
    assert hardware.processor.__wrapped__().type == kind


def test_a_gpu_without_kernels_gives_way_to_the_cpu_with_a_message(monkeypatch, caplog):
    def ones(*_, device):
        raise RuntimeError("CUDA error: no kernel image is available for execution on the device\nFor debugging...")

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", False)
    monkeypatch.setattr(torch, "ones", ones)
    assert hardware.is_cpu(hardware.processor.__wrapped__())
    assert "using the CPU" in caplog.text and "no kernel image" in caplog.text and "debugging" not in caplog.text


@pytest.fixture
def spec(tmp_path):
    rows = TensorDataset(torch.randn(64, *SHAPE), torch.arange(64) % 2)
    settings = {"preset": "fedavg", "topology.edges": 0, "topology.devices": 2, "server.rounds": 1}
    fedtier.simulate(cnn(SHAPE, 2, (6,)), rows, rows, settings=settings, out=tmp_path / "run", progress=False)
    return load_saved(tmp_path / "run").spec


needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA GPU")


@pytest.mark.gpu
@needs_gpu
def test_a_real_gpu_passes_the_trial_and_is_chosen(caplog):
    assert hardware.processor.__wrapped__().type == "cuda" and "using the CPU" not in caplog.text


@pytest.mark.gpu
@needs_gpu
def test_a_run_finishes_on_the_cpu_when_a_real_gpu_can_load_no_kernel(tmp_path):
    """With these variables the driver passes over compiled kernels, and may compile none itself."""
    environment = os.environ | {"CUDA_FORCE_PTX_JIT": "1", "CUDA_DISABLE_PTX_JIT": "1"}
    command = [sys.executable, "-m", "fedtier", "simulate", "--set", "server.rounds=2", "--out", tmp_path / "run"]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0 and done.stderr.count("using the CPU") == 1, done.stderr


@pytest.mark.gpu
@needs_gpu
def test_a_model_that_tf32_rounds_beyond_the_tolerance_is_exported_from_a_real_gpu(spec, tmp_path):
    export = pytest.importorskip("fedtier.serving.export")
    with Stream(0):
        wide = nn.Sequential(nn.Conv2d(1, 128, 3), nn.Conv2d(128, 128, 3), nn.Flatten(), nn.Linear(128 * 16, 2))
    wide[-1].weight.data *= 50
    on_gpu = model.Model(wide, spec)
    export.export(on_gpu, tmp_path / "model.onnx")
    assert on_gpu.device.type == "cuda" and (tmp_path / "model.onnx").exists()
