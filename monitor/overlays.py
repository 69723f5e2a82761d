"""Drawing objects on a photo."""

from collections.abc import Sequence
from itertools import cycle, islice

import numpy as np
from PIL import Image, ImageColor, ImageDraw

from contour_rl.data import masks
from contour_rl.data.segmentation import Segmentation

INKS = ("#ffffff", "#ff9d1c", "#ff7ad9", "#b6ff4d", "#4dd8ff", "#ffe94d")
TINT = 0.3
Objects = Sequence[Sequence[np.ndarray]]
"""For each object its loops, in fractions of the photo."""


def draw_outlines(image: Image.Image, objects: Objects, width: int) -> None:
    draw = ImageDraw.Draw(image)
    for loops, ink in zip(objects, cycle(INKS)):
        for loop in loops:
            points = (np.concatenate([loop, loop[:2]]) * image.size).ravel().tolist()
            draw.line(points, "black", width=width + max(2, width * 3 // 4), joint="curve")
            draw.line(points, ink, width=width, joint="curve")


def instance_map(found: Segmentation) -> Image.Image:
    """A palette picture: 0 on the ground, and i on instance i. Where instances overlap, the smaller is on top."""
    numbers = np.zeros(found.size[::-1], np.uint8, order="F")
    for index in np.argsort([-masks.area(rle) for rle in found.rles]):
        np.copyto(numbers, np.uint8(index + 1), where=masks.decode(found.rles[index]))
    picture = Image.fromarray(numbers)
    picture.putpalette([level for ink in ("black", *islice(cycle(INKS), 255)) for level in ImageColor.getrgb(ink)])
    return picture


def overlay(photo: Image.Image, found: Segmentation, numbers: Image.Image) -> Image.Image:
    """The photo at its own size, with each instance tinted and outlined. `numbers` is its `instance_map`."""
    opacity = Image.fromarray(np.asarray(numbers).astype(bool) * np.uint8(255 * TINT))
    picture = Image.composite(numbers.convert("RGB"), photo, opacity)
    draw_outlines(picture, [[polygon / found.size] for polygon in found.polygons], max(1, round(max(photo.size) / 320)))
    return picture
