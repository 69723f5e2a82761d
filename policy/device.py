"""Where a worker computes, in what precision, and with whom."""

from typing import Literal, TypeVar

import torch
import torch.distributed as dist

from contour_rl.data.toolchain import has_c_compiler
from contour_rl.policy.config import ModelConfig

BF16_WIDTH = 512
T = TypeVar("T")


def default_device() -> torch.device:
    """Ray shows each worker its own GPU alone."""
    return torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")


def avoid_triton_without_a_compiler(device: torch.device) -> None:
    """Newer versions of torch hand a few plain operations to Triton, which crashes if it can't compile C."""
    if device.type == "cuda" and hasattr(torch.backends, "python_native") and not has_c_compiler():
        torch.backends.python_native.triton.enabled = False  # type: ignore[attr-defined]


def limit_memory(device: torch.device, gigabytes: float | None) -> None:
    if gigabytes and device.type == "cuda":
        share = gigabytes * 2**30 / torch.cuda.get_device_properties(device).total_memory
        torch.cuda.set_per_process_memory_fraction(min(1.0, share), device)


def compute_dtype(precision: Literal["auto", "bf16", "fp32"], device: torch.device, model: ModelConfig) -> torch.dtype:
    """On a CPU, bf16 pays only with instructions for it, and with matrices large enough to outweigh the casts."""
    wide = model.text["hidden_size"] >= BF16_WIDTH
    pays = device.type == "cuda" or (wide and torch.cpu._is_avx512_bf16_supported())
    return torch.bfloat16 if precision == "bf16" or (precision == "auto" and pays) else torch.float32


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
    if _alone():
        return count
    total = torch.tensor(count, device=device)
    dist.all_reduce(total)
    return int(total)


def max_over_ranks(values: list[float], device: torch.device) -> list[float]:
    """Every rank must call this."""
    if _alone():
        return values
    largest = torch.tensor(values, dtype=torch.float64, device=device)
    dist.all_reduce(largest, dist.ReduceOp.MAX)
    return largest.tolist()


def gather_from_ranks(values: list[T]) -> list[T]:
    """Every rank must call this."""
    if _alone():
        return values
    lists: list[list[T]] = [[] for _ in range(dist.get_world_size())]
    dist.all_gather_object(lists, values)
    return [value for own in lists for value in own]


def _alone() -> bool:
    return not dist.is_initialized() or dist.get_world_size() == 1
