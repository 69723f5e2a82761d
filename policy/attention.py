"""Attention over a tree of tokens. It takes queries and keys as transformers hands them to an attention function."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from contour_rl.policy.layers import attend
from contour_rl.policy.seating import Seating


@dataclass(frozen=True)
class _Layout:
    """A seating by head, so that one gather puts rows where attention wants them. All indices are flattened."""

    queries: Tensor
    """[tables, key heads, seats], into [tokens, key heads]."""
    keys_values: Tensor
    """[2, tables, key heads, keys], into [stored tokens, 2, key heads]."""
    outputs: Tensor
    """[tokens, key heads], into [tables, key heads, seats]."""
    mask: Tensor
    """Additive, [tables, 1, seats * query heads of a key head, keys]."""

    @classmethod
    def of(cls, seating: Seating, key_heads: int, sharing: int, dtype: torch.dtype) -> "_Layout":
        tables, seats, _ = seating.visible.shape
        both = torch.arange(2 * key_heads, device=seating.keys.device).view(2, 1, key_heads, 1)
        head = both[0, 0]
        table, seat = seating.cells // seats, seating.cells % seats
        hidden = ~seating.visible.repeat_interleave(sharing, dim=1)[:, None]
        return cls(
            queries=(seating.occupants.view(tables, 1, seats) * key_heads + head).flatten(),
            keys_values=(seating.keys.view(tables, 1, -1) * (2 * key_heads) + both).flatten(),
            outputs=((table * key_heads + head) * seats + seat).T.flatten(),
            mask=torch.zeros_like(hidden, dtype=dtype).masked_fill_(hidden, -torch.inf),
        )


class TreeAttention:
    """It serves every block of one pass. Keys and values are stored side by side: [tokens, 2 * key heads, width]."""

    def __init__(self, seating: Seating, *, past: Sequence[Tensor] = (), slots: Tensor | None = None) -> None:
        """`past` has each block's keys and values of earlier tokens, and the seating counts this pass's after them.

        With `slots`, `past` is a preallocated KV cache instead, and this pass's tokens are written to those rows of it.
        """
        self.seating, self.past, self.slots = seating, past, slots
        self._layout: _Layout | None = None

    def __call__(self, block: int, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """From [tokens, heads, width] to [tokens, heads * width], and the keys and values of these tokens alone.

        The heads that share a key attend as further queries of one head, so that no key is repeated.
        """
        keys_values = stored = torch.cat([key, value], dim=1)
        if self.slots is not None:
            stored = self.past[block].index_copy_(0, self.slots, keys_values)
        elif self.past:
            stored = torch.cat([self.past[block], keys_values])
        tokens, key_heads, width = key.shape
        if self._layout is None:
            self._layout = _Layout.of(self.seating, key_heads, query.shape[1] // key_heads, query.dtype)
        layout, by_table = self._layout, (len(self.seating.visible), key_heads, -1, width)

        by_key_head = query.reshape(tokens * key_heads, -1)
        queries = by_key_head.index_select(0, layout.queries).view(by_table)
        keys, values = stored.view(-1, width).index_select(0, layout.keys_values).view(2, *by_table).unbind()
        attended = attend(queries, keys, values, layout.mask).reshape(-1, by_key_head.shape[1])
        return attended.index_select(0, layout.outputs).view(tokens, -1), keys_values
