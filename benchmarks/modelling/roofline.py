"""The time that an H100 takes for one kernel. Each operator that is not a view or an allocation is one kernel."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from simulation.calls import Call
from simulation.tensors import tensors_in
from torch import Tensor
from torch.utils.flop_counter import flop_registry

BYTES_PER_SECOND = 2.4e12
FLOPS_BY_DTYPE = {torch.bfloat16: 600e12, torch.float32: 45e12}
OTHER_FLOPS = 30e12
ATTENTION_FLOPS = 250e12
MASKED_ATTENTION_FLOPS = 120e12
ATTENTION_BACKWARD_FACTOR = 2.5
SHORTEST_KERNEL_SECONDS = 2.5e-6
GATHERS = {"embedding", "gather", "grid_sampler_2d", "index", "index_select", "_embedding_bag_forward_only"}
"""These read as much as they write, however large their table is."""


@dataclass(frozen=True, slots=True)
class Kernel:
    name: str
    flops: float
    moved_bytes: float
    seconds: float


def kernel_of(call: Call, result: Any) -> Kernel | None:
    operator = call.operator
    outputs = tensors_in([result])
    if operator.is_allocation or not (outputs or operator.mutates):
        return None
    if operator.name in ("attention", "attention_backward"):
        return _attention(call)
    flops = _flops(call, result)
    speed = FLOPS_BY_DTYPE.get(call.inputs[0].dtype, OTHER_FLOPS) if flops else OTHER_FLOPS
    return _kernel(operator.name, flops, speed, _bytes(outputs) + _bytes(_read_by(call, outputs)))


def _kernel(name: str, flops: float, speed: float, moved_bytes: float) -> Kernel:
    seconds = max(SHORTEST_KERNEL_SECONDS, flops / speed, moved_bytes / BYTES_PER_SECOND)
    return Kernel(name, flops, moved_bytes, seconds)


def _attention(call: Call) -> Kernel:
    query, key, value, mask = call.args[:4]
    factor = 1 if call.operator.name == "attention" else ATTENTION_BACKWARD_FACTOR
    flops = 4 * query.numel() * key.shape[2]
    moved_bytes = _bytes(tensors_in([query, key, value, mask])) + _bytes([query])  # The output is as large as this.
    speed = ATTENTION_FLOPS if mask is None else MASKED_ATTENTION_FLOPS
    return _kernel(call.operator.name, factor * flops, speed, factor * moved_bytes)


def _flops(call: Call, result: Any) -> float:
    name = call.operator.name.removesuffix("_")
    if name in ("mm", "bmm"):
        return 2 * result.numel() * call.args[0].shape[-1]
    if name in ("addmm", "baddbmm"):
        return 2 * result.numel() * call.args[1].shape[-1]
    formula = flop_registry.get(call.operator.function.overloadpacket)
    return formula(*call.args, **call.kwargs, out_val=result) if formula else 0


def _read_by(call: Call, outputs: list[Tensor]) -> list[Tensor]:
    name = call.operator.name
    if name in GATHERS:
        return outputs
    if name.startswith("new_") or name.endswith("_like"):
        return []
    return call.inputs[1:] if name == "copy_" else call.inputs


def _bytes(tensors: Iterable[Tensor]) -> int:
    """An axis that is only broadcast is read once."""
    total = 0
    for tensor in tensors:
        size = tensor.itemsize
        for length, stride in zip(tensor.shape, tensor.stride(), strict=True):
            if stride:
                size *= length
        total += size
    return total
