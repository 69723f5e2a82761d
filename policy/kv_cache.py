"""The language model during decoding: a preallocated KV cache, and passes over it that never read from the device."""

from collections.abc import Sequence

import torch
from torch import Tensor

from contour_rl.policy.attention import TreeAttention
from contour_rl.policy.lora import split_lora
from contour_rl.policy.seating import Seating, round_up
from contour_rl.policy.streams import PassInputs
from contour_rl.policy.transfer import upload
from contour_rl.policy.vlim import Prefix, Vlim

CAPACITY_STEP = 4096
"""Under CUDA graphs the cache grows by this many tokens at a time, since growing it drops the graphs."""


class CachedModel:
    def __init__(self, vlim: Vlim, prefix: Prefix, capacity: int) -> None:
        """The cache has room for `capacity` tokens, and starts with those of the `prefix`."""
        self._vlim, self._graphs = vlim, vlim.execution.graphs
        lora, like = prefix.weights.lora, prefix.keys_values[0]
        blocks, row = len(prefix.keys_values), like.shape[1:]
        if self._graphs is None:
            cache = like.new_empty(blocks, capacity, *row)
        else:
            size = blocks * round_up(capacity, CAPACITY_STEP) * row.numel()
            cache = self._graphs.buffer("kv_cache", size, like.dtype).view(blocks, -1, *row)
            self._graphs.follow([*vlim.token_tables(), *vlim.embedding_shifts])
            if lora is not None:  # Graphs read the adapter from one place, which gets the current weights each time.
                lora = self._graphs.buffer("lora", len(lora), lora.dtype).copy_(lora)
        cache[:, : len(like)] = torch.stack(prefix.keys_values)
        self._cache: Sequence[Tensor] = cache.unbind()
        self._lora = split_lora(vlim.language.model.layers, lora)

    def feed(self, inputs: PassInputs) -> Tensor:
        """Add the tokens to the cache, and give their final states."""
        arrays = inputs.ids, inputs.positions, inputs.slots, inputs.cells, inputs.occupants, inputs.keys
        tensors = upload(self._vlim.device, *arrays) + upload(self._vlim.device, inputs.visible)
        return self._pass(*tensors) if self._graphs is None else self._graphs.call(self._pass, *tensors)

    def _pass(
        self,
        ids: Tensor,
        positions: Tensor,
        slots: Tensor,
        cells: Tensor,
        occupants: Tensor,
        keys: Tensor,
        visible: Tensor,
    ) -> Tensor:
        seating = Seating(cells=cells, occupants=occupants, keys=keys, visible=visible)
        attention = TreeAttention(seating, past=self._cache, slots=slots)
        return self._vlim.transform(self._vlim.words(ids), positions, attention, self._lora).final
