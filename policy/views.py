"""A photo as the networks see it. Both forms are stretched, never padded, so fractions of the photo hold in each."""

import math
from dataclasses import dataclass, replace

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from contour_rl.policy.config import ContourConfig

MERGE = 2
"""Patches along the side of an image token."""
MAX_GRID_SIDE = 510
"""MoonViT's rotary table ends here, in patches."""


@dataclass(frozen=True)
class View:
    """Made once a photo, and handed from the rollout worker to the learner."""

    photo_id: str
    size: tuple[int, int]
    """The photo's width and height."""
    grid: tuple[int, int]
    """Rows and columns of image tokens."""
    features: Tensor
    """The tower's output, [tokens, merged width]."""
    canvas: Tensor
    """The input of the pixel features, uint8 [height, width, 3]."""

    @property
    def patches(self) -> Tensor:
        """The features as they were before each square of them became a token, [rows, columns, tower's width]."""
        return self.features.detach().view(*self.grid, MERGE, MERGE, -1).transpose(1, 2).flatten(2, 3).flatten(0, 1)

    def to(self, device: torch.device | str) -> "View":
        return replace(self, features=self.features.to(device), canvas=self.canvas.to(device))


def normalise(pixels: Tensor) -> Tensor:
    return pixels / 127.5 - 1


@dataclass(frozen=True)
class Patcher:
    """LocateAnything's preprocessing: shrink to the limit on patches, then stretch to whole image tokens."""

    patch: int
    max_patches: int

    def grid(self, width: int, height: int) -> tuple[int, int]:
        """Rows and columns of image tokens."""
        token, longest = self.patch * MERGE, MAX_GRID_SIDE // MERGE
        columns, rows = (min(math.ceil(side / token), longest) for side in self._shrunk(width, height))
        return rows, columns

    def fit(self, image: Image.Image) -> Tensor:
        """The tower's input, uint8 [height, width, 3]."""
        height, width = (side * MERGE * self.patch for side in self.grid(*image.size))
        return torch.from_numpy(np.array(_resize(_resize(image, *self._shrunk(*image.size)), width, height)))

    def _shrunk(self, width: int, height: int) -> tuple[int, int]:
        patches = (width // self.patch) * (height // self.patch)
        scale = math.sqrt(self.max_patches / max(patches, self.max_patches))
        return max(1, int(width * scale)), max(1, int(height * scale))


def canvas(image: Image.Image, config: ContourConfig) -> Tensor:
    """Convolutions see padding, so a canvas depends on its own photo's size alone."""
    unit = 2**config.levels
    scale = min(1, config.max_canvas / max(image.size))
    width, height = (max(1, round(side * scale / unit)) * unit for side in image.size)
    return torch.from_numpy(np.array(_resize(image, width, height)))


def _resize(image: Image.Image, width: int, height: int) -> Image.Image:
    return image.resize((width, height), Image.Resampling.BICUBIC)
