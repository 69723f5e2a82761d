"""How a policy's layers are run: eagerly or compiled, keeping their activations or computing them again."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

from contour_rl.policy.compiler import Compiler
from contour_rl.policy.graphs import CudaGraphs

T = TypeVar("T")


def attention_kernels() -> AbstractContextManager[None]:
    """All but cuDNN's, which plans anew for each new shape."""
    return sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH])


@dataclass
class Execution:
    """All modules of a policy share one. By default everything is eager."""

    compiler: Compiler | None = None
    graphs: CudaGraphs | None = None
    activation_checkpointing: bool = False

    def compiled(self, function: Callable[..., T], *args: Any) -> T:
        return function(*args) if self.compiler is None else self.compiler.call(function, *args)

    def checkpointed(self, function: Callable[..., T], *args: Any) -> T:
        if not (self.activation_checkpointing and torch.is_grad_enabled()):
            return function(*args)
        return checkpoint(
            function,
            *args,
            use_reentrant=False,
            early_stop=False,  # It would end the rerun with an exception, which the compiler would take for a failure.
            context_fn=lambda: (nullcontext(), attention_kernels()),  # The rerun must choose the same kernels.
        )
