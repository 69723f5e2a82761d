"""Where a worker computes, and in what precision."""

from typing import Literal

import torch


def default_device() -> torch.device:
    """Ray shows each worker its own GPU alone."""
    return torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")


def compute_dtype(precision: Literal["auto", "bf16", "fp32"], device: torch.device) -> torch.dtype:
    return torch.bfloat16 if precision == "bf16" or (precision == "auto" and device.type == "cuda") else torch.float32
