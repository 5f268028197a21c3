"""Where models are trained and scored. Everything else, the weights between two steps included, stays on the CPU."""

import functools
import logging

import torch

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


def memory_budget(device: torch.device) -> int:
    return (
        int(torch.cuda.get_device_properties(device).total_memory) // GPU_SHARE if device.type == "cuda" else CPU_MEMORY
    )
