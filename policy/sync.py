"""The weights that a learner sends to its rollout workers, as one flat buffer."""

import warnings
import zlib
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from contour_rl.policy.model import Policy
from contour_rl.policy.transfer import download


@dataclass(frozen=True)
class FlatWeights:
    layout: int
    """A checksum of the names, shapes and precisions."""
    buffer: np.ndarray
    """Bytes. Ray shares a numpy array between processes without a copy, where it would pickle tensors."""


@torch.no_grad()
def flatten_weights(policy: Policy) -> FlatWeights:
    """A copy on the host."""
    sections = _sections(policy)
    parts = [
        torch.cat([weight.flatten() for weight in weights.values()]).to(dtype).view(torch.uint8)
        for dtype, weights in sections.items()
    ]
    (buffer,) = download(torch.cat(parts))
    return FlatWeights(layout=_layout(sections), buffer=buffer.numpy())


@torch.no_grad()
def load_flat_weights(policy: Policy, flat: FlatWeights) -> None:
    sections = _sections(policy)
    if flat.layout != _layout(sections):
        raise ValueError("the weights don't match the model's in their names, shapes or precisions")
    with warnings.catch_warnings(action="ignore"):  # torch warns that Ray's arrays are read-only, and we only read.
        buffer = torch.from_numpy(flat.buffer).to(policy.device)
    start = 0
    for dtype, by_name in sections.items():
        weights = [weight.view(-1) for weight in by_name.values()]
        sizes = [len(weight) for weight in weights]
        end = start + sum(sizes) * dtype.itemsize
        torch._foreach_copy_(weights, buffer[start:end].view(dtype).split(sizes))
        start = end


def _sections(policy: Policy) -> dict[torch.dtype, dict[str, Tensor]]:
    """The tuned weights by the precision in which they travel, fp32 first.

    A bf16 forward pass rounds its matrices before it uses them. They travel rounded, which halves the buffer and
    changes no result. Only the layer that gives the actions computes in fp32.
    """
    matrices = {id(layer.weight) for layer in policy.modules() if isinstance(layer, nn.Linear | nn.Conv2d)}
    if policy.config.head == "contour":
        matrices.remove(id(policy.contour.decoder.action.weight))
    sections: dict[torch.dtype, dict[str, Tensor]] = {torch.float32: {}}
    for name, weight in policy.tuned().items():
        sections.setdefault(policy.dtype if id(weight) in matrices else torch.float32, {})[name] = weight
    return sections


def _layout(sections: dict[torch.dtype, dict[str, Tensor]]) -> int:
    entries = [(name, weight.shape, dtype) for dtype, weights in sections.items() for name, weight in weights.items()]
    return zlib.crc32(repr(entries).encode())
