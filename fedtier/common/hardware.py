"""Where models are trained and scored. Everything else, the weights between two steps included, stays on the CPU."""

import functools

import torch

CPU = torch.device("cpu")
CPU_MEMORY = 1 << 28  # bytes that the jobs or candidates of one chunk may take
GPU_SHARE = 8  # one part in so many of a GPU's memory, for the same. Its free memory would change the chunks


@functools.cache
def processor() -> torch.device:
    """The first CUDA GPU, if there is one. An empty CUDA_VISIBLE_DEVICES hides them all."""
    if not torch.cuda.is_available():
        return CPU
    torch.backends.cudnn.deterministic = True
    return torch.device("cuda", 0)


def memory_budget(device: torch.device) -> int:
    return (
        int(torch.cuda.get_device_properties(device).total_memory) // GPU_SHARE if device.type == "cuda" else CPU_MEMORY
    )
