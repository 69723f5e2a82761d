"""A photo as the networks see it. Both forms are stretched, never padded, so fractions of the photo hold in each."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from contour_rl.policy.config import ContourConfig
from contour_rl.policy.transfer import download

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

    def to(self, device: torch.device) -> "View":
        """For a view on the host, or already on that device."""
        features, canvas = (tensor.to(device, non_blocking=True) for tensor in (self.features, self.canvas))
        return replace(self, features=features, canvas=canvas)


def to_host(views: Sequence[View]) -> list[View]:
    """Copies that can travel. A slice of the tower's output would be pickled with the whole batch behind it."""
    distinct = {view.photo_id: view for view in views}
    tensors = iter(download(*(tensor for view in distinct.values() for tensor in (view.features, view.canvas))))
    copies = {key: replace(view, features=next(tensors), canvas=next(tensors)) for key, view in distinct.items()}
    return [copies[view.photo_id] for view in views]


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
