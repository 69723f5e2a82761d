"""Turning on CUDA graphs and torch.compile for a policy."""

from typing import Literal

from contour_rl.data.toolchain import has_c_compiler
from contour_rl.policy.compiler import Compiler
from contour_rl.policy.graphs import CudaGraphs
from contour_rl.policy.model import Policy

COMPILE_WIDTH = 512
"""A narrower language model is done training before compiling would have paid for itself."""


def accelerate(policy: Policy, *, cuda_graphs: bool, compile: bool | Literal["auto"]) -> None:
    """Graphs are for a GPU alone. Both are checked against eager code when first used, and dropped if they fail."""
    on_gpu = policy.device.type == "cuda"
    if compile == "auto":
        compile = on_gpu and policy.vlim.width >= COMPILE_WIDTH and has_c_compiler()
    policy.execution.compiler = Compiler(policy.device, policy.dtype) if compile else None
    policy.execution.graphs = CudaGraphs(policy.device, policy.dtype) if cuda_graphs and on_gpu else None
