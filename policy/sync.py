"""The weights that learner ranks send to rollout workers. Each rank that sends has a shard, as one flat buffer."""

import warnings
import zlib
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from contour_rl.policy.model import Policy
from contour_rl.policy.transfer import download

Sections = dict[torch.dtype, dict[str, Tensor]]
"""Tuned weights by the precision in which they travel, fp32 first."""


@dataclass(frozen=True)
class FlatWeights:
    layout: int
    """A checksum of the names, shapes and precisions."""
    buffer: np.ndarray
    """Bytes. Ray shares a numpy array between processes without a copy, where it would pickle tensors."""


class WeightShards:
    """How a policy's tuned weights are dealt into shards of about equal size. Its adapter must be in place.

    A bf16 forward pass rounds its matrices before it uses them. They travel rounded, which halves the buffers and
    changes no result. Only the layer that gives the actions computes in fp32.
    """

    def __init__(self, policy: Policy, count: int) -> None:
        matrices = {id(layer.weight) for layer in policy.modules() if isinstance(layer, nn.Linear | nn.Conv2d)}
        if policy.config.head == "contour":
            matrices.remove(id(policy.contour.decoder.action.weight))
        self._device = policy.device
        self._shards: list[Sections] = [{torch.float32: {}, policy.dtype: {}} for _ in range(count)]
        sizes = np.zeros(count, int)
        for name, weight in sorted(policy.tuned().items(), key=lambda item: -item[1].numel()):
            shard, dtype = sizes.argmin(), policy.dtype if id(weight) in matrices else torch.float32
            self._shards[shard][dtype][name] = weight
            sizes[shard] += weight.numel() * dtype.itemsize
        self._shards = [{dtype: part for dtype, part in sections.items() if part} for sections in self._shards]
        self._layouts = list(map(_layout, self._shards))

    @torch.no_grad()
    def flatten(self, shard: int) -> FlatWeights:
        """A copy on the host."""
        parts = [
            torch.cat([weight.flatten() for weight in weights.values()]).to(dtype).view(torch.uint8)
            for dtype, weights in self._shards[shard].items()
        ]
        (buffer,) = download(torch.cat(parts))
        return FlatWeights(layout=self._layouts[shard], buffer=buffer.numpy())

    @torch.no_grad()
    def load(self, shards: Sequence[FlatWeights]) -> None:
        if [flat.layout for flat in shards] != self._layouts:
            raise ValueError("the weights don't match the model's in their names, shapes or precisions")
        for flat, sections in zip(shards, self._shards, strict=True):
            with warnings.catch_warnings(action="ignore"):  # torch warns that Ray's arrays are read-only. We only read.
                _fill(sections, torch.from_numpy(flat.buffer).to(self._device))


def flatten_weights(policy: Policy) -> FlatWeights:
    """All of them, as a single shard."""
    return WeightShards(policy, 1).flatten(0)


def _fill(sections: Sections, buffer: Tensor) -> None:
    start = 0
    for dtype, by_name in sections.items():
        weights = [weight.view(-1) for weight in by_name.values()]
        sizes = [len(weight) for weight in weights]
        end = start + sum(sizes) * dtype.itemsize
        torch._foreach_copy_(weights, buffer[start:end].view(dtype).split(sizes))
        start = end


def _layout(sections: Sections) -> int:
    entries = [(name, weight.shape, dtype) for dtype, weights in sections.items() for name, weight in weights.items()]
    return zlib.crc32(repr(entries).encode())
