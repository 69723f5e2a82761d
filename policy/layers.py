"""Small layers that the networks share."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.nn.functional as F
from torch import Tensor, nn

BF16_VECTOR = 32
"""A CPU's softmax over fewer bf16 numbers than fill a register is five times slower than one in fp32."""


def take(table: Tensor, index: Tensor) -> Tensor:
    """`table[index]`. The backward pass of plain indexing adds in no fixed order, so CPU runs would not repeat."""
    return table.index_select(0, index.flatten() % len(table)).unflatten(0, index.shape)


def masked_mean(states: Tensor, mask: Tensor) -> Tensor:
    """Over the axis before the last. It is zero where nothing counts."""
    return states.where(mask[..., None], 0).sum(dim=-2) / mask.sum(dim=-1, keepdim=True).clamp(min=1)


def waves(values: Tensor, width: int, top: float = 20) -> Tensor:
    """Sines and cosines of values in 0..1, with 1 to `top` half-turns across that range."""
    angles = values[..., None] * math.pi * torch.logspace(0, math.log10(top), width // 2, device=values.device)
    return torch.cat([angles.sin(), angles.cos()], dim=-1)


@contextmanager
def dropout(head: nn.Module, rate: float) -> Iterator[None]:
    """Dropout is off outside this block, whatever a module's training flag says."""
    layers = [module for module in head.modules() if isinstance(module, nn.Dropout)]
    before = [(layer.p, layer.training) for layer in layers]
    for layer in layers:
        layer.p, layer.training = rate, True
    try:
        yield
    finally:
        for layer, state in zip(layers, before, strict=True):
            layer.p, layer.training = state


def feed_forward(width: int, hidden: int) -> nn.Sequential:
    return nn.Sequential(nn.LayerNorm(width), mlp(width, hidden, width), nn.Dropout(0))


def is_cpu_bf16(tensor: Tensor) -> bool:
    """Several of torch's fused kernels are slow or inexact there."""
    return tensor.device.type == "cpu" and tensor.dtype == torch.bfloat16


def attend(queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None) -> Tensor:
    """Scaled dot-product attention. On a CPU in bf16, torch's fused one is two to five times slower than this."""
    if not is_cpu_bf16(queries):
        return F.scaled_dot_product_attention(queries, keys, values, mask)
    scores = (queries / math.sqrt(queries.shape[-1])) @ keys.mT
    if mask is not None:
        scores += (torch.where(mask, 0, -torch.inf) if mask.dtype == torch.bool else mask).to(scores.dtype)
    precision = torch.float32 if scores.shape[-1] < BF16_VECTOR else scores.dtype
    return scores.softmax(dim=-1, dtype=precision).to(values.dtype) @ values


def mlp(inputs: int, hidden: int, outputs: int, *, silent: bool = False) -> nn.Sequential:
    """A `silent` one gives zero until it is trained."""
    return nn.Sequential(nn.Linear(inputs, hidden), nn.GELU(), linear(hidden, outputs, silent=silent))


def projection(inputs: int, outputs: int) -> nn.Sequential:
    """How a head takes in the VLIM's states, whose scale differs from block to block."""
    return nn.Sequential(nn.LayerNorm(inputs), nn.Linear(inputs, outputs))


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

    def forward(self, states: Tensor, mask: Tensor | None, memory: Tensor | None = None) -> Tensor:
        normed = self.norm(states)
        parts = (self.query(normed), *self.key_value(normed if memory is None else memory).chunk(2, dim=-1))
        query, key, value = (part.unflatten(-1, (self.heads, -1)).transpose(1, 2) for part in parts)
        read = attend(query, key, value, mask)
        return states + self.dropout(self.output(read.transpose(1, 2).flatten(2)))


class Encoder(nn.Module):
    def __init__(self, width: int, heads: int, layers: int) -> None:
        super().__init__()
        self.attentions = nn.ModuleList(Attention(width, heads) for _ in range(layers))
        self.feed_forwards = nn.ModuleList(feed_forward(width, 2 * width) for _ in range(layers))
        self.norm = nn.LayerNorm(width)

    def forward(self, states: Tensor, real: Tensor) -> Tensor:
        for attention, feed in zip(self.attentions, self.feed_forwards, strict=True):
            states = attention(states, real[:, None, None])
            states = states + feed(states)
        return self.norm(states)
