"""What CUDA refuses, and what makes its host wait."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from simulation.calls import Operator
from simulation.tensors import CudaTensor, tensors_in

READ, UPLOAD = "read", "upload"
COPIES = {"_to_copy", "copy_", "_foreach_copy_"}
INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
NEED_VALUES = {
    "_local_scalar_dense",
    "_unique",
    "_unique2",
    "allclose",
    "bincount",
    "equal",
    "masked_select",
    "nonzero",
    "unique_consecutive",
    "unique_dim",
    "_linalg_check_errors",
}
"""These give the host a value, or a result whose shape depends on values."""


def check_devices(operator: Operator, args: Sequence[Any], on_host: Sequence[Tensor]) -> None:
    """Host tensors may join a call on the device only as a side of a copy, as indices, or as scalars that are read."""
    if operator.name in COPIES:
        return
    indices = []
    if operator.name in INDEXING and isinstance(args[0], CudaTensor):
        indices = tensors_in(args[1])
    written = tensors_in(args[:1]) if operator.mutates else []
    for tensor in on_host:
        is_scalar = tensor.dim() == 0 and not _is_among(tensor, written)
        if not is_scalar and not _is_among(tensor, indices):
            raise RuntimeError(
                f"{operator.function}: Expected all tensors to be on the same device, but found cuda:0 and cpu"
            )


def wait_of(
    operator: Operator, args: Sequence[Any], kwargs: dict[str, Any], on_host: Sequence[Tensor], to_device: bool
) -> str | None:
    """Say whether a call reads from the device, uploads to it, or leaves the host free to go on."""
    name = operator.name
    if name in COPIES:
        lands_on_device = to_device if name == "_to_copy" else isinstance(tensors_in(args)[0], CudaTensor)
        if not lands_on_device:
            return READ
        return UPLOAD if on_host else None
    if name in INDEXING:
        if on_host:  # Even the number in `tensor[indices] = 0` is copied over.
            return UPLOAD
        return READ if any(index.dtype == torch.bool for index in tensors_in(args[1])) else None
    if operator.function is torch.ops.aten.repeat_interleave.Tensor:
        return READ if kwargs.get("output_size") is None else None
    return READ if name in NEED_VALUES else None


def _is_among(tensor: Tensor, others: Sequence[Tensor]) -> bool:
    return any(tensor is other for other in others)
