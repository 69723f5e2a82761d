"""Where a worker computes, in what precision, and with whom."""

from typing import Literal

import torch
import torch.distributed as dist


def default_device() -> torch.device:
    """Ray shows each worker its own GPU alone."""
    return torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")


def compute_dtype(precision: Literal["auto", "bf16", "fp32"], device: torch.device) -> torch.dtype:
    return torch.bfloat16 if precision == "bf16" or (precision == "auto" and device.type == "cuda") else torch.float32


def join_process_group(device: torch.device, rank: int = 0, world: int = 1, rendezvous: str = "") -> None:
    """Unless this process is in one. Several ranks meet at `rendezvous`, which is torch's `init_method`.

    Left to themselves, DeepSpeed and vLLM would open a TCP store, which listens on every address.
    """
    if dist.is_initialized():
        return
    backend = "nccl" if device.type == "cuda" else "gloo"
    if world == 1:
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    else:
        dist.init_process_group(backend, rendezvous, rank=rank, world_size=world)


def sum_over_ranks(count: int, device: torch.device) -> int:
    """Every rank must call this."""
    total = torch.tensor(count, device=device)
    if dist.is_initialized():
        dist.all_reduce(total)
    return int(total)


def max_over_ranks(values: list[float], device: torch.device) -> list[float]:
    """Every rank must call this."""
    largest = torch.tensor(values, dtype=torch.float64, device=device)
    if dist.is_initialized():
        dist.all_reduce(largest, dist.ReduceOp.MAX)
    return largest.tolist()
