"""The one sample type: a photo, an expression and the objects that it refers to."""

import io
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from contour_rl.data.masks import Rle


@dataclass(frozen=True)
class Photo:
    id: str
    encoded: bytes = field(repr=False)
    """The file as it was imported."""
    width: int
    height: int
    oriented: bool = False
    """Whether the size and the annotations refer to the photo after its EXIF orientation."""

    def decode(self) -> Image.Image:
        """RGB pixels in the annotations' frame, on white where the file is transparent."""
        image: Image.Image = Image.open(io.BytesIO(self.encoded))
        if self.oriented:
            image = ImageOps.exif_transpose(image)
        if image.mode.startswith("I;16"):  # Pillow's own conversion clips at 255.
            image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        return image.convert("RGB")


@dataclass(frozen=True)
class Target:
    box: tuple[float, float, float, float]
    """x1, y1, x2, y2 in pixels."""
    mask: Rle | None
    """None where only the box is known, which serves stage I."""


@dataclass(frozen=True)
class Sample:
    id: str
    photo: Photo
    expression: str
    split: str
    targets: tuple[Target, ...]
    extra: dict[str, Any] = field(default_factory=dict)
    """The record's other fields, as the user gave them."""

    @property
    def masks(self) -> list[Rle]:
        return [target.mask for target in self.targets if target.mask is not None]

    @property
    def boxes(self) -> np.ndarray:
        """The targets' boxes as fractions of the photo, [targets, 4]."""
        scale = (self.photo.width, self.photo.height) * 2
        return np.array([target.box for target in self.targets]).reshape(-1, 4) / scale


def photo_runs(samples: Iterable[Sample]) -> list[list[int]]:
    """Positions in `samples`, cut wherever the photo changes."""
    runs = groupby(enumerate(samples), key=lambda pair: pair[1].photo.id)
    return [[position for position, _ in run] for _, run in runs]
