"""The LoRA weights as a forward pass reads them: one flat tensor in the precision of the pass, and views into it.

peft holds two fp32 parameters for each projection, 504 at the paper's size, and autocast would cast each by itself.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

ADAPTER = "default"
"""peft's name for the only adapter."""


class Lora(NamedTuple):
    """The adapters of projections that read the same input."""

    down: Tensor
    """Their A matrices, stacked so that one product serves all: [projections * rank, inputs]."""
    ups: tuple[Tensor, ...]
    """Their B matrices, each [outputs, rank]."""


class BlockLora(NamedTuple):
    """It follows `projections`. A field is None where the pass has no adapter."""

    query_key_value: Lora | None = None
    output: Lora | None = None
    gate_up: Lora | None = None
    down: Lora | None = None


def projections(block: Any) -> tuple[tuple[Any, ...], ...]:
    """A block's linear layers, grouped by the input that they read."""
    attention, mlp = block.self_attn, block.mlp
    query_key_value = (attention.q_proj, attention.k_proj, attention.v_proj)
    return query_key_value, (attention.o_proj,), (mlp.gate_proj, mlp.up_proj), (mlp.down_proj,)


def flatten_lora(blocks: Any, dtype: torch.dtype) -> Tensor | None:
    """The blocks' current LoRA weights, if they have any. Gradients flow back to peft's parameters."""
    if not hasattr(blocks[0].self_attn.q_proj, "lora_A"):
        return None
    weights = []
    for block in blocks:
        for layers in projections(block):
            weights += [layer.lora_A[ADAPTER].weight for layer in layers]
            weights += [layer.lora_B[ADAPTER].weight for layer in layers]
    return torch.cat([weight.flatten() for weight in weights]).to(dtype)


def split_lora(blocks: Any, flat: Tensor | None) -> list[BlockLora]:
    """Each block's views of a tensor that `flatten_lora` made. All blocks have the shapes of the first."""
    if flat is None:
        return [BlockLora()] * len(blocks)
    groups = projections(blocks[0])
    rank = groups[0][0].r[ADAPTER]
    sizes = []
    for layers in groups:
        sizes += [len(layers) * rank * layers[0].in_features, *(layer.out_features * rank for layer in layers)]
    parts = iter(flat.split(sizes * len(blocks)))

    def next_lora(count: int) -> Lora:
        down = next(parts).view(count * rank, -1)
        return Lora(down=down, ups=tuple(next(parts).view(-1, rank) for _ in range(count)))

    return [BlockLora(*(next_lora(len(layers)) for layers in groups)) for _ in blocks]
