"""One call of an operator, and what its schema says about it."""

from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

UNDECLARED_VIEWS = {"_unsafe_view", "unsafe_split", "unsafe_split_with_sizes", "set_", "resize_"}
ALLOCATIONS = {"empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided"}


@dataclass(frozen=True)
class Operator:
    function: OpOverload
    name: str
    """It has no namespace and no overload, as in `add_`."""
    is_view: bool
    """It touches shapes and strides, and no numbers."""
    is_allocation: bool
    is_collective: bool
    is_random: bool
    mutates: bool
    runs_on_cuda: bool
    runs_on_cpu: bool


@dataclass(slots=True)
class Call:
    """The tensors in it are plain ones."""

    operator: Operator
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    inputs: list[Tensor]
    to_device: bool = True
    """Whether new results belong on the device."""


@cache
def describe(function: OpOverload) -> Operator:
    name = function.overloadpacket.__name__
    return Operator(
        function=function,
        name=name,
        is_view=function.is_view or torch.Tag.inplace_view in function.tags or name in UNDECLARED_VIEWS,
        is_allocation=name in ALLOCATIONS,
        is_collective=function.namespace == "c10d",
        is_random=torch.Tag.nondeterministic_seeded in function.tags,
        mutates=function._schema.is_mutable,
        runs_on_cuda=torch._C._dispatch_has_computed_kernel_for_dispatch_key(function.name(), "CUDA"),
        runs_on_cpu=torch._C._dispatch_has_computed_kernel_for_dispatch_key(function.name(), "CPU"),
    )


def mutated_result(call: Call) -> Any:
    """Give what an in-place or `out=` call returns, without running it."""
    schema = call.operator.function._schema
    if not schema.returns:
        return None
    outs = [call.kwargs[argument.name] for argument in schema.arguments if argument.is_out]
    if not outs:
        return call.args[0]
    return outs[0] if len(outs) == 1 else tuple(outs)
