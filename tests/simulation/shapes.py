"""The shapes of a call's results, found without computing them."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from simulation.calls import Call
from simulation.tensors import META, convert


@dataclass(frozen=True)
class Layout:
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: torch.dtype

    @classmethod
    def of(cls, tensor: Tensor) -> "Layout":
        return cls(tensor.size(), tensor.stride(), tensor.dtype)

    def empty(self, device: torch.device = META) -> Tensor:
        return torch.empty_strided(self.shape, self.stride, dtype=self.dtype, device=device)


_known: dict[tuple[Any, ...], Any] = {}


def infer(call: Call) -> Any:
    """Give the results as meta tensors. Many meta kernels are slow Python, so their answers are remembered."""
    key = (call.operator.function, _signature(call.args), _signature(call.kwargs.items()))
    if key not in _known:
        _known[key] = convert(_run_on_meta(call), Layout.of)
    return convert(_known[key], Layout.empty, Layout)


def _run_on_meta(call: Call) -> Any:
    args, kwargs = convert((call.args, call.kwargs), lambda tensor: Layout.of(tensor).empty())
    if "device" in kwargs:
        kwargs["device"] = META
    if "generator" in kwargs:
        kwargs["generator"] = None
    result = call.operator.function(*args, **kwargs)
    if call.operator.name == "convolution" and result.dim() == 4 and args[0].stride(1) == 1:
        # cuDNN keeps a channels-last input's format, and the meta kernel does not know that.
        return result.contiguous(memory_format=torch.channels_last)
    return result


def _signature(values: Any) -> tuple[Any, ...]:
    parts: list[Any] = []
    for value in values:
        if isinstance(value, Tensor):
            parts.append((value.size(), value.stride(), value.dtype))
        elif isinstance(value, (list, tuple)):
            parts.append(_signature(value))
        else:
            parts.append((type(value), value))  # 1 and 1.0 are equal keys, but they promote differently.
    return tuple(parts)
