"""Small layers that the networks share."""

import torch.nn.functional as F
from torch import Tensor, nn


def take(table: Tensor, index: Tensor) -> Tensor:
    """`table[index]`. The backward pass of plain indexing adds in no fixed order, so runs would not repeat exactly."""
    return table.index_select(0, index.flatten() % len(table)).unflatten(0, index.shape)


def mlp(inputs: int, hidden: int, outputs: int, *, silent: bool = False) -> nn.Sequential:
    """A `silent` one gives zero until it is trained."""
    return nn.Sequential(nn.Linear(inputs, hidden), nn.GELU(), linear(hidden, outputs, silent=silent))


def linear(inputs: int, outputs: int, *, silent: bool = False) -> nn.Linear:
    layer = nn.Linear(inputs, outputs)
    if silent:
        nn.init.zeros_(layer.weight)
        nn.init.zeros_(layer.bias)
    return layer


class Attention(nn.Module):
    """A pre-norm residual attention. With no memory, it is self-attention."""

    def __init__(self, width: int, heads: int, *, silent: bool = False) -> None:
        super().__init__()
        self.heads = heads
        self.norm = nn.LayerNorm(width)
        self.query = nn.Linear(width, width)
        self.key_value = nn.Linear(width, 2 * width)
        self.output = linear(width, width, silent=silent)
        self.dropout = nn.Dropout(0)

    def forward(self, states: Tensor, mask: Tensor, memory: Tensor | None = None) -> Tensor:
        normed = self.norm(states)
        parts = (self.query(normed), *self.key_value(normed if memory is None else memory).chunk(2, dim=-1))
        query, key, value = (part.unflatten(-1, (self.heads, -1)).transpose(1, 2) for part in parts)
        read = F.scaled_dot_product_attention(query, key, value, attn_mask=mask)
        return states + self.dropout(self.output(read.transpose(1, 2).flatten(2)))
