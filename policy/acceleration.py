"""Turning on what makes a policy faster on its device: CUDA graphs, torch.compile, and a CPU's way of waiting."""

from typing import Literal

from contour_rl.data.toolchain import has_c_compiler
from contour_rl.policy.compiler import Compiler
from contour_rl.policy.graphs import CudaGraphs
from contour_rl.policy.model import Policy
from contour_rl.policy.spinning import spin_only_on_idle_cores

COMPILE_WIDTH = 512
"""A narrower language model is done training before compiling would have paid for itself."""


def accelerate(policy: Policy, *, cuda_graphs: bool, compile: bool | Literal["auto"]) -> None:
    """Graphs are for a GPU alone. Both are checked against eager code when first used, and dropped if they fail."""
    on_gpu = policy.device.type == "cuda"
    if not on_gpu:
        spin_only_on_idle_cores()
    if compile == "auto":
        compile = on_gpu and policy.vlim.width >= COMPILE_WIDTH and has_c_compiler()
    policy.execution.compiler = Compiler(policy.device, policy.dtype) if compile else None
    policy.execution.graphs = CudaGraphs(policy.device, policy.dtype) if cuda_graphs and on_gpu else None
