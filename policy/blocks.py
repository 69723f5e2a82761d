"""One block of Qwen2 or Llama, on transformers' own weights.

Its own forward pass takes twice the operations. The parts before and after attention are separate functions, because
their shapes depend on the number of tokens alone, and so each is compiled once for all blocks and batches.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from contour_rl.policy.attention import TreeAttention
from contour_rl.policy.execution import Execution
from contour_rl.policy.layers import is_cpu_bf16
from contour_rl.policy.lora import ADAPTER, BlockLora, Lora, projections


class Rotary(NamedTuple):
    """Rotary position embeddings, each [tokens, 1, head width]."""

    cosines: Tensor
    signed_sines: Tensor
    """The first half is negated, so that a roll of the channels can stand for transformers' `rotate_half`."""

    @classmethod
    def of(cls, cosines: Tensor, sines: Tensor) -> "Rotary":
        first, second = sines.chunk(2, dim=-1)
        return cls(cosines=cosines[:, None], signed_sines=torch.cat([-first, second], dim=-1)[:, None])

    def rotate(self, heads: Tensor) -> Tensor:
        """From [tokens, heads, head width] to the same."""
        swapped = heads.roll(heads.shape[-1] // 2, -1)
        return torch.addcmul(heads * self.cosines, swapped, self.signed_sines).to(heads.dtype)


def run_block(
    block: Any,
    lora: BlockLora,
    states: Tensor,
    rotary: Rotary,
    attention: TreeAttention,
    index: int,
    execution: Execution,
) -> tuple[Tensor, Tensor]:
    """From [tokens, width] to the same. It also gives the tokens' keys and values, as `TreeAttention` does."""
    query, key, value = execution.compiled(before_attention, block, lora.query_key_value, states, rotary)
    attended, keys_values = attention(index, query, key, value)
    return execution.compiled(
        after_attention, block, lora._replace(query_key_value=None), states, attended
    ), keys_values


def before_attention(block: Any, lora: Lora | None, states: Tensor, rotary: Rotary) -> tuple[Tensor, Tensor, Tensor]:
    """The rotated queries and keys, and the values, each [tokens, heads, head width]."""
    projected = _project_result(projections(block)[0], lora, rms_norm, block.input_layernorm, states)
    query, key, value = (part.unflatten(1, (-1, block.self_attn.head_dim)) for part in projected)
    return rotary.rotate(query), rotary.rotate(key), value


def after_attention(block: Any, lora: BlockLora, states: Tensor, attended: Tensor) -> Tensor:
    _, output_layers, gate_up_layers, down_layers = projections(block)
    states = states + _project(output_layers, lora.output, attended, _low_rank(lora.output, attended))[0]
    gate, up = _project_result(gate_up_layers, lora.gate_up, rms_norm, block.post_attention_layernorm, states)
    return states + _project_result(down_layers, lora.down, _gated, block.mlp.act_fn, gate, up)[0]


def rms_norm(layer: Any, states: Tensor) -> Tensor:
    if not is_cpu_bf16(states):
        return F.rms_norm(states, states.shape[-1:], layer.weight, layer.variance_epsilon).to(states.dtype)
    # There, torch's own works on fp32 copies, and keeps three of them for the backward pass.
    squares = torch.linalg.vector_norm(states, dim=-1, keepdim=True, dtype=torch.float32).square()
    return states * (squares / states.shape[-1] + layer.variance_epsilon).rsqrt().to(states.dtype) * layer.weight


def _gated(activation: Any, gate: Tensor, up: Tensor) -> Tensor:
    return activation(gate) * up


def _project_result(
    layers: Sequence[Any], lora: Lora | None, function: Callable[..., Tensor], *args: Any
) -> list[Tensor]:
    """Project the result of a cheap, elementwise `function`.

    LoRA's gradient needs that result. A CPU computes it again, which saves a third of a block's activations. On a GPU
    the compiler makes that choice.
    """

    def inputs(*args: Any) -> tuple[Tensor, Tensor | None]:
        states = function(*args)
        return states, _low_rank(lora, states)

    if args[-1].device.type == "cpu" and args[-1].requires_grad:
        return _project(layers, lora, *checkpoint(inputs, *args, use_reentrant=False, preserve_rng_state=False))
    return _project(layers, lora, *inputs(*args))


def _low_rank(lora: Lora | None, states: Tensor) -> Tensor | None:
    return None if lora is None else F.linear(states, lora.down)


def _project(layers: Sequence[Any], lora: Lora | None, states: Tensor, low_rank: Tensor | None) -> list[Tensor]:
    bases = [getattr(layer, "base_layer", layer) for layer in layers]
    outputs = [F.linear(states, base.weight, base.bias) for base in bases]
    if lora is None or low_rank is None:
        return outputs
    parts = low_rank.chunk(len(layers), dim=1) if len(layers) > 1 else [low_rank]
    for output, part, up, layer in zip(outputs, parts, lora.ups, layers, strict=True):
        output.addmm_(part, up.T, alpha=layer.scaling[ADAPTER])
    return outputs
