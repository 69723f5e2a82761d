"""Copies between the host and a GPU. Each plain copy makes the host wait for the GPU, so these take several at once."""

import numpy as np
import torch
from torch import Tensor

ALIGNMENT = 16
"""In bytes. Every array in a shared buffer starts at a multiple of it."""


def upload(device: torch.device, *arrays: np.ndarray) -> list[Tensor]:
    """Small arrays of any types and shapes, as tensors on the device. On a GPU they travel as one buffer."""
    tensors = [torch.from_numpy(np.ascontiguousarray(array)) for array in arrays]
    if device.type == "cpu":
        return tensors
    sizes = [-(-tensor.nbytes // ALIGNMENT) * ALIGNMENT for tensor in tensors]

    def views_of(buffer: Tensor) -> list[Tensor]:
        parts = zip(buffer.split(sizes), tensors, strict=True)
        return [part[: like.nbytes].view(like.dtype).view(like.shape) for part, like in parts]

    buffer = torch.empty(sum(sizes), dtype=torch.uint8)
    for view, tensor in zip(views_of(buffer), tensors, strict=True):
        view.copy_(tensor)
    return views_of(buffer.to(device, non_blocking=True))


def download(*tensors: Tensor) -> list[Tensor]:
    """Copies on the host. The host waits once, after the last has been queued."""
    copies = [tensor.detach().to("cpu", non_blocking=True, copy=True) for tensor in tensors]
    for device in {tensor.device for tensor in tensors if tensor.device.type == "cuda"}:
        torch.cuda.synchronize(device)
    return copies
