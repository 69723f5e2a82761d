"""What computes the device's numbers, and what is told of its work. The GPU benchmark replaces both."""

from collections.abc import Sequence
from typing import Any

import torch
from torch._decomp import decomposition_table

from simulation import shapes
from simulation.calls import Call, mutated_result
from simulation.tensors import CPU, convert

PRODUCTS = {"mm", "bmm", "addmm", "addmm_", "baddbmm", "convolution", "convolution_backward"}


class Backend:
    """It computes real numbers with the CPU's kernels."""

    def run(self, call: Call) -> Any:
        operator = call.operator
        if operator.name in PRODUCTS and all(tensor.dtype == torch.bfloat16 for tensor in call.inputs):
            return _multiply_in_fp32(call)
        if operator.runs_on_cpu:
            return operator.function(*call.args, **call.kwargs)
        if operator.function not in decomposition_table:
            raise NotImplementedError(f"the simulated device has no way to compute {operator.function} on a CPU")
        return decomposition_table[operator.function](*call.args, **call.kwargs)

    def allocate_results(self, call: Call) -> Any:
        """Give the results that `run` would give, but with no values in them, and write to no input."""
        if call.operator.mutates:
            return mutated_result(call)
        return convert(shapes.infer(call), lambda result: shapes.Layout.of(result).empty(CPU))


class Observer:
    """It hears of everything that would take a GPU or its host some time. This one ignores it all."""

    def ran(self, call: Call, result: Any) -> None:
        """The host has launched a call."""

    def captured(self, call: Call, result: Any) -> Any:
        """A graph has recorded a call. Whatever this returns is handed to `replayed`."""

    def replayed(self, notes: Sequence[Any]) -> None:
        """The host has launched a graph."""

    def recorded_event(self) -> None:
        """The host has put an event in the stream."""

    def waited(self, kind: str, copied_bytes: int) -> None:
        """The host has waited for the device, in a `read` or an `upload`."""


def _multiply_in_fp32(call: Call) -> Any:
    """Tensor cores also add in fp32 and round once, and most CPUs are many times slower in bf16."""
    kwargs = dict(call.kwargs)
    out = kwargs.pop("out", None)
    args = convert(call.args, torch.Tensor.float)
    dtype = args[-1] if isinstance(args[-1], torch.dtype) else torch.bfloat16
    if isinstance(args[-1], torch.dtype):  # Only CUDA has the overloads that take an `out_dtype`.
        args = args[:-1]
    result = call.operator.function.overloadpacket(*args, **kwargs)
    if call.operator.mutates:
        return (call.args[0] if out is None else out).copy_(result)
    return convert(result, lambda tensor: tensor.to(dtype))
