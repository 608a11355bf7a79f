"""Questions for torch about the GPUs. None makes a context on a device other than the one named."""

import torch


def problem_with(device: str) -> str | None:
    """Why this CUDA device cannot be used, if it cannot."""
    if not torch.backends.cuda.is_built():
        return f"this torch ({torch.__version__}) was built without CUDA"
    if not torch.cuda.is_available():
        return "torch finds no usable GPU"
    if int(device.partition(":")[2] or 0) >= torch.cuda.device_count():
        return f"the last GPU here is cuda:{torch.cuda.device_count() - 1}"
    return None


def default_gpu(local_rank: int) -> str:
    """What a bare `cuda` means: the calling program's current GPU, or else one per rank."""
    index = torch.cuda.current_device() if torch.cuda.is_initialized() else local_rank % torch.cuda.device_count()
    return f"cuda:{index}"


def synchronize(device: str) -> None:
    torch.cuda.synchronize(device)


def free_memory(device: str) -> int:
    return torch.cuda.mem_get_info(device)[0]
