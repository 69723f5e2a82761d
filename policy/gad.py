"""The geometric action decoder (GAD): from a ring's observations to a chunk of actions for every vertex."""

import math
from contextlib import nullcontext
from typing import NamedTuple, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from contour_rl.policy.config import ContourConfig
from contour_rl.policy.execution import Execution
from contour_rl.policy.layers import Attention, dropout, feed_forward, linear, mlp, projection, take
from contour_rl.policy.pixels import PixelMaps
from contour_rl.policy.readout import Readout
from contour_rl.policy.rings import Rings, grid_points

HARMONICS = 32
ARC_BUCKETS = 32
ROI_EXTENT = 1.25


class Surroundings(NamedTuple):
    """What the decoder attends to in every cycle."""

    arcs: Tensor
    """[instances, vertices, width]: each vertex's place along its ring."""
    ring_bias: Tensor
    """[instances, heads, vertices, vertices], with padding shut out."""
    memory: Tensor
    memory_mask: Tensor
    expression_mask: Tensor


class DecoderLayer(nn.Module):
    def __init__(self, config: ContourConfig) -> None:
        super().__init__()
        self.ring = Attention(config.width, config.heads)
        self.memory = Attention(config.width, config.heads)
        self.feed_forward = feed_forward(config.width, config.feed_forward)
        self.routed = Attention(config.width, config.heads, silent=True)

    def forward(self, states: Tensor, around: Surroundings, routed: Tensor) -> Tensor:
        states = self.ring(states, around.ring_bias)
        states = self.memory(states, around.memory_mask, around.memory)
        states = states + self.feed_forward(states)
        return self.routed(states, around.expression_mask, routed)


class ActionDecoder(nn.Module):
    def __init__(self, config: ContourConfig, language_width: int, execution: Execution) -> None:
        super().__init__()
        width = config.width
        self.config, self.execution = config, execution
        self.place = mlp(4, width, width)
        self.arc = mlp(2 * HARMONICS, width, width)
        self.cycle = nn.Parameter(0.02 * torch.randn(config.cycles, width))
        self.arc_bias = nn.Parameter(torch.zeros(ARC_BUCKETS, config.heads))
        self.instance = projection(language_width, width)
        self.relation = mlp(5, width, width)
        self.roi = nn.Linear(config.channels, width)
        self.roi_place = nn.Parameter(0.2 * torch.randn(config.roi_side**2, width))
        self.memory_norm = nn.LayerNorm(width)
        self.layers = nn.ModuleList(DecoderLayer(config) for _ in range(config.layers))
        self.head = nn.Sequential(nn.LayerNorm(width), mlp(width, width, width), nn.GELU())
        self.action = linear(width, 2 * config.chunk, silent=True)

    def surroundings(self, readout: Readout, pixels: PixelMaps, rings: Rings) -> Surroundings:
        family = take(self.instance(readout.features), readout.siblings)
        family = family + self.relation(relations(rings, readout.siblings))
        cells = rings.to_photo(grid_points(self.config.roi_side, ROI_EXTENT, rings.size.device)[None])
        roi = self.roi(pixels.sample(cells)) + self.roi_place
        lengths, kind = rings.lengths, rings.length_of  # The arc terms depend on a ring's length alone.
        harmonics = torch.arange(1, HARMONICS + 1, device=kind.device)
        angles = 2 * math.pi * (rings.index / lengths[:, None])[..., None] * harmonics
        bias = take(self.arc_bias, arc_buckets(rings.index, lengths, self.config.max_vertices)).permute(0, 3, 1, 2)
        bias = bias.masked_fill((rings.index >= lengths[:, None])[:, None, None], -torch.inf)
        return Surroundings(
            arcs=take(self.arc(torch.cat([angles.sin(), angles.cos()], dim=-1)).float(), kind),
            ring_bias=take(bias, kind).to(family.dtype),  # Or every layer would cast it.
            memory=self.memory_norm(torch.cat([roi, family], dim=1)),
            memory_mask=F.pad(readout.siblings >= 0, (roi.shape[1], 0), value=True)[:, None, None],
            expression_mask=readout.expression_mask[readout.query_of][:, None, None],
        )

    def forward(
        self, profiles: Tensor, coordinates: Tensor, cycle: int, around: Surroundings, routed: list[Tensor]
    ) -> Tensor:
        """The mean of each action, [instances, vertices, chunk, 2], in fp32."""
        states = profiles + self.place(coordinates) + around.arcs + self.cycle[cycle]
        for layer, words in zip(self.layers, routed, strict=True):
            rate = cast(DecoderLayer, layer).ring.dropout.p
            states = self.execution.checkpointed(self._run_layer, layer, rate, states, around, words)
        states = self.head(states)
        with torch.autocast(states.device.type, enabled=False):
            return self.action(states.float()).unflatten(-1, (-1, 2))

    def _run_layer(
        self, layer: DecoderLayer, dropout_rate: float, states: Tensor, around: Surroundings, words: Tensor
    ) -> Tensor:
        """Activation checkpointing calls it again in the backward pass, when dropout has been turned off."""
        with dropout(layer, dropout_rate) if dropout_rate else nullcontext():
            return self.execution.compiled(DecoderLayer.forward, layer, states, around, words)


def arc_buckets(index: Tensor, lengths: Tensor, longest: int) -> Tensor:
    """Log-spaced buckets of the signed distance around a ring of each length, [lengths, vertices, vertices]."""
    around = lengths[:, None, None]
    ahead = (index - index[:, None]) % around
    half = ARC_BUCKETS // 2
    distance = torch.minimum(ahead, around - ahead)
    return (distance.log1p() / math.log1p(longest / 2) * (half - 1)).round().long() + half * (2 * ahead > around)


def relations(rings: Rings, siblings: Tensor) -> Tensor:
    """Each sibling's offset, log size ratio and box IoU, [instances, siblings, 5]."""
    size, other = rings.size[:, None], rings.size[siblings]
    offset = rings.centre[siblings] - rings.centre[:, None]
    overlap = ((size + other) / 2 - offset.abs()).clamp(min=0).minimum(size.minimum(other)).prod(-1, keepdim=True)
    iou = overlap / (size.prod(-1, keepdim=True) + other.prod(-1, keepdim=True) - overlap)
    # asinh leaves neighbours as they are, and tames the offsets from a sliver of a box.
    return torch.cat([(offset / size).asinh(), (other / size).log(), iou], dim=-1)
