"""One block of Qwen2 or Llama, on transformers' and peft's own weights.

Their own forward passes take twice the operations, and on a GPU launching those is what decoding waits for. They also
attend over whole padded rows, most of which a tree hides.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from contour_rl.policy.layers import attend
from contour_rl.policy.seating import Seating


class Pass:
    """What all blocks share when they read some tokens."""

    def __init__(self, model: Any, states: Tensor, positions: Tensor, seating: Seating) -> None:
        self.cosines, sines = (part[0, :, None] for part in model.rotary_emb(states, positions[None]))
        first, second = sines.chunk(2, dim=-1)
        self.sines, self.seating = torch.cat([-first, second], dim=-1), seating
        self.sharing = model.config.num_attention_heads // model.config.num_key_value_heads
        hidden = ~seating.visible.repeat_interleave(self.sharing, dim=1)[:, None]
        self.mask = states.new_zeros(hidden.shape).masked_fill_(hidden, -torch.inf)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, cached: Tensor | None) -> tuple[Tensor, Tensor]:
        """The heads that share a key attend as further queries of one head, so that no key is repeated."""
        (tables, seats, _), (_, heads, width) = self.seating.visible.shape, query.shape
        both = torch.cat([query, key], dim=1)
        both = torch.addcmul(both * self.cosines, both.roll(width // 2, -1), self.sines).to(value.dtype)
        query, key = both.split([heads, key.shape[1]], dim=1)
        memory = torch.cat([key, value], dim=1)
        memory = memory if cached is None else torch.cat([cached, memory])
        keys, values = (
            memory.index_select(0, self.seating.keys)
            .view(tables, -1, *memory.shape[1:])
            .transpose(1, 2)
            .chunk(2, dim=1)
        )
        seated = query.new_zeros(tables * seats, heads, width).index_copy_(0, self.seating.cells, query)
        queries = seated.view(tables, seats, -1, self.sharing, width).transpose(1, 2).flatten(2, 3)
        read = attend(queries, keys, values, self.mask).unflatten(2, (seats, -1)).transpose(1, 2)
        return read.reshape(tables * seats, -1).index_select(0, self.seating.cells), memory


def run_block(block: Any, states: Tensor, shared: Pass, cached: Tensor | None) -> tuple[Tensor, Tensor]:
    """From [tokens, width] to the same. Also gives the keys and values, those that were `cached` first."""
    attention, mlp = block.self_attn, block.mlp
    normed = rms_norm(block.input_layernorm, states)
    query, key, value = (
        _project(layer, normed).view(len(states), -1, attention.head_dim)
        for layer in (attention.q_proj, attention.k_proj, attention.v_proj)
    )
    read, memory = shared.attend(query, key, value, cached)
    states = states + _project(attention.o_proj, read)
    normed = rms_norm(block.post_attention_layernorm, states)
    gated = mlp.act_fn(_project(mlp.gate_proj, normed)) * _project(mlp.up_proj, normed)
    return states + _project(mlp.down_proj, gated), memory


def rms_norm(layer: Any, states: Tensor) -> Tensor:
    return F.rms_norm(states, states.shape[-1:], layer.weight, layer.variance_epsilon).to(states.dtype)


def _project(layer: Any, states: Tensor) -> Tensor:
    if isinstance(layer, nn.Linear):
        return layer(states)
    low, up = F.linear(states, layer.lora_A["default"].weight), layer.lora_B["default"].weight
    return layer.base_layer(states).addmm_(low, up.to(low.dtype).T, alpha=layer.scaling["default"])
