"""Pixel features: a U-Net over the canvas at stride 2, with the visual grid added at its coarsest level."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from contour_rl.policy.config import ContourConfig
from contour_rl.policy.execution import Execution
from contour_rl.policy.layers import is_cpu_bf16, projection
from contour_rl.policy.readout import Readout
from contour_rl.policy.views import MERGE, View, normalise

PIXELS_AT_ONCE = 1 << 21
"""Of canvases in one batch. It bounds memory."""


@dataclass(frozen=True)
class PixelMaps:
    maps: list[Tensor]
    """One a photo, [1, channels, height, width], in fp32 so that coordinates are never rounded."""
    instances_per_photo: list[int]

    def sample(self, points: Tensor) -> Tensor:
        """Bilinear samples, [instances, ..., channels], at fractions of each instance's photo. Zero off the photo."""
        grids = (2 * points - 1).flatten(1, -2)[None].split(self.instances_per_photo, dim=1)
        samples = [F.grid_sample(*pair, align_corners=False)[0] for pair in zip(self.maps, grids, strict=True)]
        return torch.cat([part.permute(1, 2, 0) for part in samples]).unflatten(1, points.shape[1:-1])


class PixelNorm(nn.LayerNorm):
    """LayerNorm over the channels of each pixel."""

    def forward(self, maps: Tensor) -> Tensor:
        return self.channels_last(maps.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)

    def channels_last(self, pixels: Tensor) -> Tensor:
        weight, bias = self.weight.to(pixels.dtype), self.bias.to(pixels.dtype)
        with torch.autocast(pixels.device.type, enabled=False):  # On a GPU it would make the largest tensors fp32.
            if is_cpu_bf16(pixels):  # That kernel sums the weights' gradients in bf16, and loses a third of them.
                return torch.addcmul(bias, F.layer_norm(pixels, self.normalized_shape), weight)
            return F.layer_norm(pixels, self.normalized_shape, weight, bias)


class ConvBlock(nn.Sequential):
    """A convolution, a norm and GELU. The last two are compiled, on a flat list of pixels that suits any canvas."""

    def __init__(self, inputs: int, outputs: int, execution: Execution, stride: int = 1) -> None:
        super().__init__(nn.Conv2d(inputs, outputs, 3, stride, padding=1), PixelNorm(outputs))
        self.execution = execution

    def forward(self, maps: Tensor) -> Tensor:
        return self.execution.checkpointed(self._forward, maps)

    def _forward(self, maps: Tensor) -> Tensor:
        convolution, norm = self
        pixels = convolution(maps).permute(0, 2, 3, 1)
        # A plain view would show the compiler the batch behind it, and a batch of one would be compiled anew.
        flat = torch.ops.aten._unsafe_view(pixels.contiguous(), (-1, pixels.shape[-1]))
        activated = self.execution.compiled(norm_and_gelu, norm, flat)
        return activated.view(pixels.shape).permute(0, 3, 1, 2)


def norm_and_gelu(norm: PixelNorm, pixels: Tensor) -> Tensor:
    return F.gelu(norm.channels_last(pixels))


def _resized(maps: Tensor, like: Tensor) -> Tensor:
    with torch.autocast(maps.device.type, enabled=False):
        return F.interpolate(maps, like.shape[-2:], mode="bilinear")


def by_shape(network: Callable[[list[int]], Tensor], views: Sequence[View]) -> list[Tensor]:
    """A batch of one for each view. `network` is given the numbers of views of equal shape, to compute together."""
    batches = defaultdict(list)
    results: dict[int, Tensor] = {}
    for number, view in enumerate(views):
        batches[view.canvas.shape, view.grid].append(number)
    for (shape, _), alike in batches.items():
        size = max(1, PIXELS_AT_ONCE // shape[:2].numel())
        for numbers in (alike[start : start + size] for start in range(0, len(alike), size)):
            results.update(zip(numbers, network(numbers).split(1), strict=True))
    return [results[number] for number in range(len(views))]


def _canvases(views: Sequence[View]) -> Tensor:
    return normalise(torch.stack([view.canvas for view in views])).permute(0, 3, 1, 2)


class ShapeFeatures(nn.Module):
    """Convolutions over the canvas that give a vector for each image token."""

    def __init__(self, channels: Sequence[int], width: int) -> None:
        super().__init__()
        block = partial(ConvBlock, execution=Execution())
        halvings = (block(*pair, stride=2) for pair in pairwise((3, *channels)))
        self.layers = nn.Sequential(*halvings, *(block(channels[-1], channels[-1]) for _ in range(2)))
        self.project = nn.Linear(MERGE**2 * channels[-1], width)

    def forward(self, views: Sequence[View]) -> list[Tensor]:
        def tokens(photos: list[int]) -> Tensor:
            maps = self.layers(_canvases([views[photo] for photo in photos]))
            maps = F.interpolate(maps, [MERGE * side for side in views[photos[0]].grid], mode="bilinear")
            return self.project(F.pixel_unshuffle(maps, MERGE).flatten(2).mT)

        return [own[0] for own in by_shape(tokens, views)]


class PixelFeatures(nn.Module):
    def __init__(self, config: ContourConfig, language_width: int, patch_width: int, execution: Execution) -> None:
        super().__init__()
        width, block = config.channels, partial(ConvBlock, execution=execution)
        sizes = pairwise((3, *config.stem, width))
        self.stem = nn.Sequential(*(block(*pair, stride=1 if index else 2) for index, pair in enumerate(sizes)))
        self.down = nn.ModuleList(
            nn.Sequential(block(width, width, stride=2 if level else 1), block(width, width))
            for level in range(config.levels)
        )
        self.grid = projection(language_width, width)
        self.patches = projection(patch_width, width) if config.tower_patches else None
        self.up = nn.ModuleList(nn.Sequential(block(width, width), block(width, width)) for _ in range(config.levels))
        self.residual = nn.ModuleList(block(width, width) for _ in range(2))
        self.norm = PixelNorm(width)

    def forward(self, readout: Readout) -> PixelMaps:
        def u_net(photos: list[int]) -> Tensor:
            grids = torch.stack([readout.grids[photo] for photo in photos])
            return self._u_net([readout.views[photo] for photo in photos], grids).float()

        return PixelMaps(by_shape(u_net, readout.views), readout.instances_per_photo)

    def _u_net(self, views: Sequence[View], grids: Tensor) -> Tensor:
        maps = self.stem(_canvases(views))
        skips = []
        for level in self.down:
            maps = level(maps)
            skips.append(maps)
        maps = self.grid(grids).permute(0, 3, 1, 2)
        if self.patches is not None:
            patches = self.patches(torch.stack([view.patches for view in views]).float()).permute(0, 3, 1, 2)
            skips[-2:] = (skip + _resized(patches, skip) for skip in skips[-2:])
        for level, skip in zip(self.up, reversed(skips), strict=True):
            maps = level(skip + _resized(maps, skip))
        for block in self.residual:
            maps = maps + block(maps)
        return self.norm(maps)
