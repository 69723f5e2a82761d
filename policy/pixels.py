"""Pixel features: a U-Net over the canvas at stride 2, with the visual grid added at its coarsest level."""

from collections import defaultdict
from dataclasses import dataclass
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from contour_rl.policy.config import ContourConfig
from contour_rl.policy.readout import Readout
from contour_rl.policy.views import normalise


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
        return super().forward(maps.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


def _block(inputs: int, outputs: int, stride: int = 1) -> nn.Module:
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, stride, padding=1), PixelNorm(outputs), nn.GELU())


class PixelFeatures(nn.Module):
    def __init__(self, config: ContourConfig, language_width: int) -> None:
        super().__init__()
        width = config.channels
        sizes = pairwise((3, *config.stem, width))
        self.stem = nn.Sequential(*(_block(*pair, stride=1 if index else 2) for index, pair in enumerate(sizes)))
        self.down = nn.ModuleList(
            nn.Sequential(_block(width, width, stride=2 if level else 1), _block(width, width))
            for level in range(config.levels)
        )
        self.grid = nn.Sequential(nn.LayerNorm(language_width), nn.Linear(language_width, width))
        self.up = nn.ModuleList(nn.Sequential(_block(width, width), _block(width, width)) for _ in range(config.levels))
        self.residual = nn.ModuleList(_block(width, width) for _ in range(2))
        self.norm = PixelNorm(width)

    def forward(self, readout: Readout) -> PixelMaps:
        """Photos of equal shape go through together."""
        batches = defaultdict(list)
        for photo, (canvas, grid) in enumerate(zip(readout.canvases, readout.grids, strict=True)):
            batches[canvas.shape, grid.shape].append(photo)
        maps: dict[int, Tensor] = {}
        for photos in batches.values():
            canvases = torch.stack([readout.canvases[photo] for photo in photos])
            grids = torch.stack([readout.grids[photo] for photo in photos])
            maps.update(zip(photos, self._u_net(canvases, grids).float().split(1), strict=True))
        return PixelMaps([maps[photo] for photo in sorted(maps)], readout.instances_per_photo)

    def _u_net(self, canvases: Tensor, grids: Tensor) -> Tensor:
        maps = self.stem(normalise(canvases).permute(0, 3, 1, 2))
        skips = []
        for level in self.down:
            maps = level(maps)
            skips.append(maps)
        maps = self.grid(grids).permute(0, 3, 1, 2)
        for level, skip in zip(self.up, reversed(skips), strict=True):
            maps = level(skip + F.interpolate(maps, skip.shape[-2:], mode="bilinear"))
        for block in self.residual:
            maps = maps + block(maps)
        return self.norm(maps)
