"""A backend on which a model of 3B parameters takes almost no memory or time.

Large float tensors are hollow: they are meta tensors, with shapes and no numbers. So is all that is computed from them.
Indices, masks and the answers' logits stay real, so the product makes its real decisions.
"""

import weakref
from typing import Any

import torch
from simulation import shapes
from simulation.backend import Backend
from simulation.calls import Call, mutated_result
from simulation.tensors import CPU, convert, tensors_in
from torch import Tensor

from contour_rl.data.answers import SYMBOLS

HOLLOW_FROM = 200_000
"""A new tensor with this many elements is hollow."""
TYPICAL_FLOAT = 0.25
JOINS = {"cat", "stack"}
PRODUCTS = {"mm", "addmm", "bmm"}
KEEP_ZERO = {"abs", "amax", "max", "maximum", "mean", "sum", "linalg_vector_norm", "pow", "sqrt", "div", "mul"}
KEEP_VALUE = {"_to_copy", "clone", "stack"}


class HollowBackend(Backend):
    """The host reads a hollow tensor as 0.25, 0 or False, except that any two hollow tensors compare as equal.

    So a check of a graph against the eager pass succeeds, whether it uses `allclose` or the largest difference.
    """

    def __init__(self) -> None:
        self._values: weakref.WeakKeyDictionary[torch.UntypedStorage, float] = weakref.WeakKeyDictionary()

    def run(self, call: Call) -> Any:
        if any(tensor.is_meta for tensor in call.inputs):
            return self._pretend(call)
        if _makes_a_large_tensor(call):
            return shapes.infer(call)
        result = super().run(call)
        # A hollow tensor that is copied into this one writes nothing, so it must not start with garbage.
        return result.zero_() if call.operator.is_allocation else result

    def allocate_results(self, call: Call) -> Any:
        if any(tensor.is_meta for tensor in call.inputs) or _makes_a_large_tensor(call):
            return self.run(call)
        return super().allocate_results(call)

    def _pretend(self, call: Call) -> Any:
        operator = call.operator
        if operator.is_collective:
            return operator.function(*convert(call.args, lambda tensor: torch.zeros(1)), **call.kwargs)
        if operator.mutates:
            return mutated_result(call)
        if operator.name in ("allclose", "equal"):
            return True
        if operator.name == "_local_scalar_dense":
            return self._filled(call.inputs[0]).item()
        if not call.to_device:
            return self._filled(call.inputs[0]).to(call.kwargs.get("dtype"))
        if operator.name == "index":
            call = _with_masks_as_indices(call)
        result = shapes.infer(call)
        if operator.name in PRODUCTS and result.shape[-1] == SYMBOLS:
            return self._filled(result)
        value = self._value_of(call)
        if value is not None:
            self._values[tensors_in([result])[0].untyped_storage()] = value
        return result

    def _filled(self, hollow: Tensor) -> Tensor:
        default = TYPICAL_FLOAT if hollow.is_floating_point() else 0
        value = self._values.get(hollow.untyped_storage(), default)
        return torch.full(hollow.shape, value, dtype=hollow.dtype, device=CPU)

    def _value_of(self, call: Call) -> float | None:
        """Follow a difference of two hollow tensors, which is zero, as far as the verdict that the host reads."""
        name, first = call.operator.name, call.inputs[0]
        if name == "sub":
            alike = len(call.inputs) == 2 and first.shape == call.inputs[1].shape
            return 0 if alike and all(tensor.is_meta for tensor in call.inputs) else None
        if name == "all":
            return 1
        known = self._values.get(first.untyped_storage())
        if name in KEEP_VALUE:
            return known
        if known == 0 and name in KEEP_ZERO:
            return 0
        return 1 if known == 0 and name in ("le", "lt") else None


def _makes_a_large_tensor(call: Call) -> bool:
    """Ask this of a call whose inputs are all real. Only factories, uploads and joins start hollow tensors."""
    if not call.to_device or call.operator.mutates or call.operator.name in ("arange", "linspace"):
        return False
    if "device" not in call.kwargs and not call.operator.name.startswith("new_") and call.operator.name not in JOINS:
        return False
    result = shapes.infer(call)
    is_picture = result.dtype == torch.uint8 and result.dim() > 1  # A flat buffer of bytes may be packed indices.
    holds_data = result.is_floating_point() or is_picture
    return holds_data and result.numel() >= HOLLOW_FROM and result.shape[-1] != SYMBOLS


def _with_masks_as_indices(call: Call) -> Call:
    """The result's shape depends on a mask's values, which a meta kernel can't see."""
    indices: list[Tensor | None] = []
    for index in call.args[1]:
        if index is not None and index.dtype == torch.bool:
            indices += index.nonzero(as_tuple=True)
        else:
            indices.append(index)
    return Call(call.operator, (call.args[0], indices), call.kwargs, call.inputs)
