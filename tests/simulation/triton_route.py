"""The eager operators that torch hands to Triton, which builds its launcher with a C compiler on first use.

In torch 2.14 that is only `bmm` with an inner size of 1. The other overrides in `torch._native` use CuTe DSL or nvmath.
The route is off if TORCH_DISABLE_NATIVE_JIT=1 when torch is imported, or once it is switched off through
`torch.backends.python_native`. This module asks torch's own registry, so it follows both.
"""

import os
import shutil
from collections.abc import Sequence
from typing import Any

import torch

from simulation.calls import Operator


def is_taken(operator: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    if "out" in kwargs:
        return False
    for override in torch._native.registry._graphs.get((operator.name, "CUDA"), ()):
        if override.dsl_name == "triton" and override.active and override.cond_fn(*args, **kwargs):
            return True
    return False


def require_compiler(operator: Operator) -> None:
    """Look where Triton does."""
    if "CC" not in os.environ and not shutil.which("gcc") and not shutil.which("clang"):
        raise RuntimeError(f"Failed to find C compiler. torch sends this {operator.name} to Triton, which needs one.")
