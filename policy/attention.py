"""Attention over a tree of tokens. It takes queries and keys as transformers hands them to an attention function."""

from collections.abc import Sequence

import torch
from torch import Tensor

from contour_rl.policy.layers import attend
from contour_rl.policy.seating import Seating


class TreeAttention:
    """It serves every block of one pass. Keys and values are stored side by side: [tokens, 2 * key heads, width]."""

    def __init__(self, seating: Seating, *, past: Sequence[Tensor] = (), slots: Tensor | None = None) -> None:
        """`past` has each block's keys and values of earlier tokens, and the seating counts this pass's after them.

        With `slots`, `past` is a preallocated KV cache instead, and this pass's tokens are written to those rows of it.
        """
        self.seating, self.past, self.slots = seating, past, slots
        self._mask: Tensor | None = None

    def __call__(self, block: int, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """From [tokens, heads, width] to [tokens, heads * width], and the keys and values of these tokens alone."""
        keys_values = visible = torch.cat([key, value], dim=1)
        if self.slots is not None:
            visible = self.past[block].index_copy_(0, self.slots, keys_values)
        elif self.past:
            visible = torch.cat([self.past[block], keys_values])
        tables, seats, _ = self.seating.visible.shape
        shown = visible.index_select(0, self.seating.keys).unflatten(0, (tables, -1))
        keys, values = shown.transpose(1, 2).chunk(2, dim=1)

        # The heads that share a key attend as further queries of one head, so that no key is repeated.
        key_heads, width = key.shape[1:]
        sharing = query.shape[1] // key_heads
        seated = query.index_select(0, self.seating.occupants).view(tables, seats, key_heads, sharing, width)
        attended = attend(seated.transpose(1, 2).flatten(2, 3), keys, values, self._additive_mask(sharing, query))
        by_seat = attended.unflatten(2, (seats, sharing)).transpose(1, 2).reshape(tables * seats, -1)
        return by_seat.index_select(0, self.seating.cells), keys_values

    def _additive_mask(self, sharing: int, like: Tensor) -> Tensor:
        if self._mask is None:
            hidden = ~self.seating.visible.repeat_interleave(sharing, dim=1)[:, None]
            self._mask = like.new_zeros(hidden.shape).masked_fill_(hidden, -torch.inf)
        return self._mask
