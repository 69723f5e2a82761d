"""The tensor that claims to be on a GPU, and the way between it and the plain tensor that holds its numbers."""

from collections.abc import Callable, Iterable
from typing import Any, ClassVar

import torch
from torch import Tensor

CUDA = torch.device("cuda", 0)
CPU = torch.device("cpu")
META = torch.device("meta")


class CudaTensor(Tensor):
    """It has CUDA's dispatch keys over host storage, so autograd and autocast follow their CUDA rules."""

    dispatch: ClassVar[Callable[..., Any]]
    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        """A dispatch mode belongs to one thread. Operations in other threads reach the device this way."""
        return cls.dispatch(op, types, args, kwargs)

    def tolist(self):
        return self.detach().cpu().tolist()

    def __format__(self, spec):
        return format(self.item(), spec) if self.dim() == 0 else repr(self)

    def __repr__(self):
        return f"CudaTensor(shape={tuple(self.shape)}, dtype={self.dtype})"


def as_cuda(plain: Tensor) -> CudaTensor:
    """The result shares the storage of `plain`."""
    return Tensor._make_subclass(CudaTensor, plain, dispatch_device=True, device_for_backend_keys=CUDA)


def as_plain(tensor: Tensor) -> Tensor:
    """The result shares the storage of `tensor`."""
    storage = tensor.untyped_storage()
    plain = torch.empty(0, dtype=tensor.dtype, device=storage.device)
    return plain.set_(storage, tensor.storage_offset(), tensor.size(), tensor.stride())


def tensors_in(values: Iterable[Any]) -> list[Tensor]:
    """Operators nest their tensors only in lists and tuples, so this does the work of a pytree in far less time."""
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, (list, tuple)):
            found += tensors_in(value)
    return found


def convert(value: Any, function: Callable[[Any], Any], kind: type = Tensor) -> Any:
    """Apply `function` to each instance of `kind` in an operator's arguments or results."""
    if isinstance(value, kind):
        return function(value)
    if isinstance(value, list):
        return [convert(item, function, kind) for item in value]
    if isinstance(value, tuple):
        return tuple([convert(item, function, kind) for item in value])
    if isinstance(value, dict):
        return {name: convert(item, function, kind) for name, item in value.items()}
    return value


def spoil(storage: torch.UntypedStorage) -> None:
    """Fill it with bytes that read as NaN in every float type, and as -1 in the signed integers."""
    if storage.device == CPU:
        torch.empty(0, dtype=torch.uint8, device=CPU).set_(storage).fill_(255)
