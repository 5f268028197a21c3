"""The processor on which models are trained and scored, and their parameters are kept and averaged."""

import functools
import logging
from collections.abc import Mapping
from copy import copy as shallow_copy
from typing import Any

import torch
from torch import Tensor

log = logging.getLogger(__name__)
CPU = torch.device("cpu")
CPU_MEMORY = 1 << 28  # bytes that the jobs or candidates of one chunk may take
GPU_SHARE = 8  # one part in so many of a GPU's memory, for the same. Its free memory would change the chunks


@functools.cache
def processor() -> torch.device:
    """The first CUDA GPU, if there is one that works. An empty CUDA_VISIBLE_DEVICES hides them all."""
    if not torch.cuda.is_available():
        return CPU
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
        return CPU
    return gpu


def _try_kernels(device: torch.device) -> None:
    """PyTorch's own kernels, cuBLAS and cuDNN each support their own range of GPUs."""
    x = torch.ones(1, 1, 2, 2, device=device)
    torch.nn.functional.conv2d(x @ x, x).item()


@functools.cache
def memory_budget(device: torch.device) -> int:
    return (
        int(torch.cuda.get_device_properties(device).total_memory) // GPU_SHARE if device.type == "cuda" else CPU_MEMORY
    )


def crowded(device: torch.device) -> bool:
    """Whether what a GPU need not hold had better wait on the CPU."""
    return device.type == "cuda" and torch.cuda.memory_allocated(device) > GPU_SHARE // 2 * memory_budget(device)


def resident(x: Tensor, device: torch.device) -> Tensor:
    """On the device if it is small enough to stay there while it is used. Otherwise it is moved a batch at a time."""
    return x.to(device) if x.nbytes <= memory_budget(device) else x


def moved_to(batch: Any, device: torch.device, *, copy: bool = False) -> Any:
    """With every tensor in it on `device`, in containers of the same types."""
    if isinstance(batch, Tensor):
        return batch.to(device, copy=copy, non_blocking=batch.is_cpu)
    if isinstance(batch, tuple | list):
        items = [moved_to(item, device, copy=copy) for item in batch]
        return type(batch)(*items) if hasattr(batch, "_fields") else type(batch)(items)
    if isinstance(batch, Mapping):
        moved: Any = shallow_copy(batch) if hasattr(batch, "__setitem__") else {}
        moved.update({key: moved_to(value, device, copy=copy) for key, value in batch.items()})
        return moved
    return shallow_copy(batch).to(device) if hasattr(batch, "to") else batch
