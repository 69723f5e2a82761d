"""Scaled dot-product attention. torch asks the card which kernel to use, so that choice is made again here.

A fused kernel is one operator in each direction, which graphs record and the GPU benchmark counts like any other.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from simulation.tensors import CudaTensor

MASK_ALIGNMENT = 8
HEAD_ALIGNMENT_BYTES = 16
_torch_attention = F.scaled_dot_product_attention
_library = torch.library.Library("simulation", "DEF")


def install() -> None:
    inputs = "Tensor query, Tensor key, Tensor value, Tensor? mask, bool causal, float scale"
    _library.define(f"attention({inputs}) -> Tensor")
    _library.define(f"attention_backward({inputs}, Tensor gradient, bool of_mask) -> Tensor[]")
    _library.impl("attention", _forward, "CompositeExplicitAutograd")
    _library.impl("attention_backward", _backward, "CompositeExplicitAutograd")
    F.scaled_dot_product_attention = scaled_dot_product_attention


def scaled_dot_product_attention(
    query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, *, scale=None, enable_gqa=False
):
    given = [tensor for tensor in (query, key, value, attn_mask) if tensor is not None]
    on_device = [isinstance(tensor, CudaTensor) for tensor in given]
    if not any(on_device):
        return _torch_attention(query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa)
    if not all(on_device):
        raise RuntimeError("attention: Expected all tensors to be on the same device, but found cuda:0 and cpu")
    query, key, value, mask = map(_autocast, (query, key, value, attn_mask))
    if mask is not None and mask.dtype == torch.bool:
        mask = torch.where(mask, query.new_zeros(()), -torch.inf)
    if any(tensor.dtype != query.dtype for tensor in (key, value, mask) if tensor is not None):
        raise RuntimeError("attention: Expected query, key, value and a float mask to have the same dtype")
    if dropout_p or not _can_fuse(query, key, value, mask, enable_gqa):
        with torch.autocast("cuda", enabled=False):
            return torch._scaled_dot_product_attention_math(
                query, key, value, mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
            )[0]
    if mask is not None and any(stride % MASK_ALIGNMENT for stride in mask.stride()[:-1]):
        length = mask.shape[-1]
        mask = F.pad(mask, (0, -length % MASK_ALIGNMENT))[..., :length]
    return Fused.apply(query, key, value, mask, is_causal, query.shape[-1] ** -0.5 if scale is None else scale)


class Fused(torch.autograd.Function):
    @staticmethod
    def forward(ctx, query, key, value, mask, causal, scale):
        output = torch.ops.simulation.attention(query, key, value, mask, causal, scale)
        ctx.save_for_backward(query, key, value, mask, output)  # The real kernels hold on to their output too.
        ctx.causal, ctx.scale = causal, scale
        return output

    @staticmethod
    def backward(ctx, gradient):
        query, key, value, mask, _ = ctx.saved_tensors
        of_mask = ctx.needs_input_grad[3]
        found = torch.ops.simulation.attention_backward(
            query, key, value, mask, ctx.causal, ctx.scale, gradient, of_mask
        )
        return found[0], found[1], found[2], found[3] if of_mask else None, None, None


def _autocast(tensor: Tensor | None) -> Tensor | None:
    if tensor is None or not tensor.is_floating_point() or not torch.is_autocast_enabled("cuda"):
        return tensor
    return tensor.to(torch.get_autocast_dtype("cuda"))


def _can_fuse(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, enable_gqa: bool) -> bool:
    """Flash attention takes no mask and only 16-bit floats. The memory-efficient kernel shares no keys among heads."""
    for tensor in (query, key, value):
        if tensor.dim() != 4 or tensor.stride(-1) != 1 or len(tensor) != len(query):
            return False
    if query.itemsize > 4 or query.shape[-1] * query.itemsize % HEAD_ALIGNMENT_BYTES:
        return False
    if key.shape[1] != query.shape[1]:
        return enable_gqa and mask is None and query.itemsize == 2
    return mask is None or mask.stride(-1) == 1


def _for_each_head(tensor: Tensor, query: Tensor) -> Tensor:
    return tensor.float().repeat_interleave(query.shape[1] // tensor.shape[1], dim=1)


def _weights(query: Tensor, key: Tensor, mask: Tensor | None, causal: bool, scale: float) -> Tensor:
    """A query that may see no key gets zeros, as it does from the real kernels."""
    scores = (query.float() * scale) @ _for_each_head(key, query).mT
    if mask is not None:
        scores += mask
    if causal:
        scores += scores.new_full(scores.shape[-2:], -torch.inf).triu(1)
    return torch.ops.aten._safe_softmax(scores, -1)


def _forward(query, key, value, mask, causal, scale):
    batch, heads, tokens, _ = query.shape
    output = query.new_empty(batch, tokens, heads, value.shape[-1]).transpose(1, 2)  # This is the kernels' layout.
    if query.is_meta:
        return output
    return output.copy_(_weights(query, key, mask, causal, scale) @ _for_each_head(value, query))


def _backward(query, key, value, mask, causal, scale, gradient, of_mask):
    inputs = [query, key, value, mask] if of_mask else [query, key, value]
    if query.is_meta:
        return [tensor.new_empty(tensor.shape) for tensor in inputs]

    def over_sharing_heads(values: Tensor) -> Tensor:
        return values.unflatten(1, (key.shape[1], -1)).sum(dim=2)

    weights = _weights(query, key, mask, causal, scale)
    of_weights = gradient.float() @ _for_each_head(value, query).mT
    of_scores = weights * (of_weights - (weights * of_weights).sum(dim=-1, keepdim=True))
    gradients = [
        of_scores @ _for_each_head(key, query) * scale,
        over_sharing_heads(of_scores.mT @ query.float()) * scale,
        over_sharing_heads(weights.mT @ gradient.float()),
    ]
    if of_mask:
        gradients.append(of_scores.sum_to_size(mask.shape))
    return [tensor.to(query.dtype) for tensor in gradients]
