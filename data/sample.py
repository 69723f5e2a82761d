"""The one sample type: a photo, an expression and the objects that it refers to."""

import io
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import Any

import numpy as np
from PIL import Image

from contour_rl.data.errors import UserError
from contour_rl.data.images import to_rgb, upright
from contour_rl.data.masks import Rle
from contour_rl.data.syntax import Parse, parse

MAX_EXPRESSION = 1000
"""Characters."""


@dataclass(frozen=True)
class Photo:
    id: str
    encoded: bytes = field(repr=False)
    """The file as it was imported."""
    width: int
    height: int
    oriented: bool = False
    """Whether the size and the annotations refer to the photo after its EXIF orientation."""
    origin: str | None = None
    """What it has in common with other copies of the same picture, where there may be any."""

    def decode(self) -> Image.Image:
        """RGB pixels in the annotations' frame."""
        image = Image.open(io.BytesIO(self.encoded))
        return to_rgb(upright(image) if self.oriented else image)


@dataclass(frozen=True, slots=True)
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
    crowds: int = 0
    """Regions that the expression refers to and that are no targets: crowds, and specks of no pixel."""
    number: int = field(default=-1, compare=False)
    """Its place in the data set that it was loaded from."""
    parse: Parse | None = field(default=None, compare=False)
    """Of the expression, where it has been made ahead for the SSVG head."""

    @property
    def masks(self) -> list[Rle]:
        return [target.mask for target in self.targets if target.mask is not None]

    @property
    def boxes(self) -> np.ndarray:
        """The targets' boxes as fractions of the photo, [targets, 4]."""
        return np.array([target.box for target in self.targets]).reshape(-1, 4) / self.scale

    @property
    def scale(self) -> tuple[int, ...]:
        """From a box in fractions of the photo to one in pixels."""
        return (self.photo.width, self.photo.height) * 2


def clean_expression(text: str) -> str:
    if len(text) > MAX_EXPRESSION:
        raise UserError(f"the expression has {len(text):,} characters, and the limit is {MAX_EXPRESSION:,}")
    if not text.strip():
        raise UserError("the expression is empty")
    if text.encode(errors="replace").decode() != text:
        raise UserError("the expression is not valid Unicode")
    return " ".join(text.split())


def parses_of(samples: Sequence[Sample]) -> list[Parse]:
    made = iter(parse([sample.expression for sample in samples if sample.parse is None]))
    return [sample.parse or next(made) for sample in samples]


def with_parses(samples: Sequence[Sample]) -> list[Sample]:
    return [replace(sample, parse=own) for sample, own in zip(samples, parses_of(samples), strict=True)]


def photo_runs(samples: Iterable[Sample]) -> list[list[int]]:
    """Positions in `samples`, cut wherever the photo changes."""
    runs = groupby(enumerate(samples), key=lambda pair: pair[1].photo.id)
    return [[position for position, _ in run] for _, run in runs]
