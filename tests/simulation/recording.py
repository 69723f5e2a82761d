"""What a CUDA graph holds: operators, the places in memory that they read and write, and frozen scalars."""

import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from simulation.calls import Call, Operator
from simulation.memory import Pool
from simulation.shapes import Layout
from simulation.tensors import convert, spoil, tensors_in


class Buffer:
    """A storage that a graph uses. As on a GPU, the graph does not keep it alive."""

    def __init__(self, storage: torch.UntypedStorage, description: str) -> None:
        self.storage = weakref.ref(storage)
        self.size = storage.nbytes()
        self.device = storage.device
        self.description = description


Scratch = dict[Buffer, torch.UntypedStorage]
"""During a replay, this holds the storages of the intermediate results that nothing else refers to."""


@dataclass(frozen=True)
class Place:
    """A tensor's position in a buffer."""

    buffer: Buffer
    offset: int
    layout: Layout

    def tensor(self, scratch: Scratch) -> Tensor:
        buffer, layout = self.buffer, self.layout
        storage = buffer.storage()
        if storage is None:
            if buffer not in scratch:
                scratch[buffer] = torch.UntypedStorage(buffer.size, device=buffer.device)
            storage = scratch[buffer]
        tensor = torch.empty(0, dtype=layout.dtype, device=buffer.device)
        return tensor.set_(storage, self.offset, layout.shape, layout.stride)


@dataclass(frozen=True)
class Step:
    operator: Operator
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    results: list[Place]
    """It is empty if the operator writes to its arguments."""

    def call(self, scratch: Scratch) -> Call:
        args, kwargs = convert((self.args, self.kwargs), lambda place: place.tensor(scratch), Place)
        return Call(self.operator, args, kwargs, tensors_in((*args, *kwargs.values())))


class Recording:
    def __init__(self, pool: Pool) -> None:
        self.pool = pool
        self.steps: list[Step] = []
        self.notes: list[Any] = []
        """The observer gave one for each call."""
        self.failed = False
        self._buffers: weakref.WeakKeyDictionary[torch.UntypedStorage, Buffer] = weakref.WeakKeyDictionary()
        self._own: list[Buffer] = []
        self._borrowed: list[Buffer] = []
        self._place_in_pool = 0

    def add(self, call: Call, result: Any, scalars: Sequence[Tensor]) -> None:
        """The `scalars` are the call's host tensors. A kernel takes them by value."""

        def record_input(tensor: Tensor) -> Tensor | Place:
            if any(tensor is scalar for scalar in scalars):
                return tensor.clone()
            return self._place(tensor, self._borrowed, call)

        args, kwargs = convert((call.args, call.kwargs), record_input)
        results = tensors_in([result])
        places = [] if call.operator.mutates else [self._place(tensor, self._own, call) for tensor in results]
        has_no_numbers = bool(results) and all(tensor.is_meta for tensor in results)
        if not call.operator.is_allocation and not has_no_numbers:
            self.steps.append(Step(call.operator, args, kwargs, places))

    def finish(self) -> None:
        """Nothing has run yet, so the outputs hold garbage."""
        for buffer in self._own:
            storage = buffer.storage()
            if storage is not None:
                spoil(storage)
                self.pool.buffers.append(buffer.storage)
        self._place_in_pool = len(self.pool.buffers)

    def check_buffers(self) -> None:
        for buffer in self._borrowed:
            if buffer.storage() is None:
                raise RuntimeError(f"the graph would use memory that was freed after its capture: {buffer.description}")

    def spoil_later_outputs(self) -> None:
        """A later capture in the same pool may have put its outputs where this graph keeps intermediate results."""
        if all(buffer.storage() is not None for buffer in self._own):
            return
        for reference in self.pool.buffers[self._place_in_pool :]:
            storage = reference()
            if storage is not None:
                spoil(storage)

    def _place(self, tensor: Tensor, new_buffers: list[Buffer], call: Call) -> Place:
        storage = tensor.untyped_storage()
        if storage not in self._buffers:
            description = f"a {tensor.dtype} tensor of shape {tuple(tensor.shape)} in {call.operator.name}"
            self._buffers[storage] = Buffer(storage, description)
            new_buffers.append(self._buffers[storage])
        return Place(self._buffers[storage], tensor.storage_offset(), Layout.of(tensor))
