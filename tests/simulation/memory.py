"""The card's memory. It counts the bytes of live storages, and knows no fragmentation, workspaces or CUDA context."""

import os
import weakref
from dataclasses import dataclass
from functools import partial

import torch

GIB = 2**30
H100_GIB = 79.2


class Pool:
    """The memory of some CUDA graphs. What a capture frees stays reserved, since every replay uses it again."""

    def __init__(self, memory: "Memory") -> None:
        self.memory = memory
        self.allocated = 0
        self.reserved = 0
        self.buffers: list[weakref.ref] = []
        """These refer to the storages that outlived their captures, oldest first."""

    def __del__(self) -> None:
        self.memory.reserved -= self.reserved


@dataclass(slots=True)
class Block:
    size: int
    pool: Pool | None
    watcher: weakref.ref


class Memory:
    def __init__(self) -> None:
        self.total = int(float(os.environ.get("SIMULATED_GIB", H100_GIB)) * GIB)
        self.fraction = 1.0
        self.allocated = 0
        self.reserved = 0
        self.peak_allocated = 0
        self.peak_reserved = 0
        self._blocks: dict[int, Block] = {}

    def track(self, storage: torch.UntypedStorage, pool: Pool | None = None) -> None:
        """Count a storage from now until it is freed. One that is known is counted again only if it was resized."""
        key, size = id(storage), storage.nbytes()
        if key in self._blocks:
            if self._blocks[key].size == size:
                return
            self._release(key)
        growth = size if pool is None else max(0, pool.allocated + size - pool.reserved)
        allowed = self.total * self.fraction
        if growth and self.reserved + growth > allowed:
            raise torch.OutOfMemoryError(
                f"CUDA out of memory. Tried to allocate {size / GIB:.3g} GiB on the simulated device, "
                f"where {self.reserved / GIB:.3g} of {allowed / GIB:.3g} GiB are in use."
            )
        # torch keeps a storage's Python object alive for as long as any tensor uses the storage.
        self._blocks[key] = Block(size, pool, weakref.ref(storage, partial(self._release, key)))
        if pool is not None:
            pool.allocated += size
            pool.reserved += growth
        self.allocated += size
        self.reserved += growth
        self.peak_allocated = max(self.peak_allocated, self.allocated)
        self.peak_reserved = max(self.peak_reserved, self.reserved)

    def reset_peaks(self) -> None:
        self.peak_allocated = self.allocated
        self.peak_reserved = self.reserved

    def _release(self, key: int, _watcher: weakref.ref | None = None) -> None:
        block = self._blocks.pop(key)
        self.allocated -= block.size
        if block.pool is None:
            self.reserved -= block.size
        else:
            block.pool.allocated -= block.size
