"""The processor on which models are trained and scored, and their parameters are kept and averaged."""

import functools
import importlib.util
import logging
import os
from collections.abc import Mapping
from copy import copy as shallow_copy
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from fedtier.common.runtime.arrays import Array, is_numpy, is_tensor, loaded_torch

if TYPE_CHECKING:
    import torch

Processor: TypeAlias = Any  # a torch.device, or `CPU`, which is all that NumPy knows

log = logging.getLogger(__name__)
CPU = "cpu"
CPU_MEMORY = 1 << 28  # bytes that the jobs or candidates of one chunk may take
GPU_SHARE = 8  # one part in so many of a GPU's memory, for the same. Its free memory would change the chunks


def is_cpu(device: Processor) -> bool:
    return (device if isinstance(device, str) else device.type) == CPU


def has_torch() -> bool:
    """Whether PyTorch is installed. It is not imported to find out."""
    return importlib.util.find_spec("torch") is not None


def may_have_gpu() -> bool:
    """Whether `processor` is worth asking: PyTorch is installed, and so is NVIDIA's driver for Linux or for WSL."""
    driven = any(Path("/dev", name).exists() for name in ("nvidiactl", "nvhost-ctrl", "dxg"))
    return driven and os.environ.get("CUDA_VISIBLE_DEVICES") != "" and has_torch()


@functools.cache
def processor() -> "torch.device":
    """PyTorch's: the first CUDA GPU, if there is one that works. An empty CUDA_VISIBLE_DEVICES hides them all."""
    import torch

    if not torch.cuda.is_available():
        return torch.device(CPU)
    torch.backends.cudnn.deterministic = True
    gpu = torch.device("cuda", 0)
    try:
        _try_kernels(gpu)
    except Exception as error:  # PyTorch's errors in starting CUDA have no class in common
        log.warning(
            "using the CPU, as PyTorch %s cannot compute on this GPU: %s. Install a build that was made for it, "
            "or set CUDA_VISIBLE_DEVICES empty.",
            torch.__version__,
            str(error).strip().partition("\n")[0].rstrip("."),
        )
        return torch.device(CPU)
    return gpu


def _try_kernels(device: "torch.device") -> None:
    """PyTorch's own kernels, cuBLAS and cuDNN each support their own range of GPUs."""
    import torch

    x = torch.ones(1, 1, 2, 2, device=device)
    torch.nn.functional.conv2d(x @ x, x).item()


@functools.cache
def memory_budget(device: Processor) -> int:
    if not str(device).startswith("cuda"):
        return CPU_MEMORY
    return int(loaded_torch().cuda.get_device_properties(device).total_memory) // GPU_SHARE


def crowded(device: Processor) -> bool:
    """Whether what a GPU need not hold had better wait on the CPU."""
    if not str(device).startswith("cuda"):
        return False
    return bool(loaded_torch().cuda.memory_allocated(device) > GPU_SHARE // 2 * memory_budget(device))


def resident(x: Array, device: Processor) -> Array:
    """On the device if it is small enough to stay there while it is used. Otherwise it is moved a batch at a time."""
    return x if is_numpy(x) or x.nbytes > memory_budget(device) else x.to(device)


def moved_to(batch: Any, device: Processor, *, copy: bool = False) -> Any:
    """With every tensor in it on `device`, in containers of the same types."""
    if is_tensor(batch):
        return batch.to(device, copy=copy, non_blocking=batch.is_cpu)
    if isinstance(batch, tuple | list):
        items = [moved_to(item, device, copy=copy) for item in batch]
        return type(batch)(*items) if hasattr(batch, "_fields") else type(batch)(items)
    if isinstance(batch, Mapping):
        moved: Any = shallow_copy(batch) if hasattr(batch, "__setitem__") else {}
        moved.update({key: moved_to(value, device, copy=copy) for key, value in batch.items()})
        return moved
    return shallow_copy(batch).to(device) if hasattr(batch, "to") else batch
