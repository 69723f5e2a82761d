"""From each way of writing an object down to a checked target."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from contour_rl.data import masks
from contour_rl.data.errors import UserError
from contour_rl.data.images import open_picture, upright
from contour_rl.data.importers.entry import PhotoFile
from contour_rl.data.masks import Rle
from contour_rl.data.sample import Target


class NoPixel(UserError):
    """An instance is well formed, but empty."""


def from_segmentation(segmentation: Any, photo: PhotoFile) -> Target:
    """COCO's polygons, which are the parts of one object, or either of its run-length forms."""
    if isinstance(segmentation, dict):
        return from_mask(masks.from_json(segmentation, photo.height, photo.width))
    try:
        polygons = [np.asarray(polygon, dtype=float).reshape(-1, 2) for polygon in segmentation]
    except (TypeError, ValueError):
        raise UserError("a segmentation must be RLE, or a list of polygons like [[x1, y1, x2, y2, ...]]") from None
    # COCO itself has stray parts of one or two points, which cover nothing.
    polygons = [polygon for polygon in polygons if len(polygon) >= 3]
    if not polygons:
        raise UserError("a polygon needs at least three points")
    points = np.concatenate(polygons)
    (left, top), (right, bottom) = points.min(axis=0).tolist(), points.max(axis=0).tolist()
    if not math.isfinite(left + top + right + bottom):
        raise UserError("a polygon has a value that is missing or not finite")
    if max(right, bottom) <= 1:
        raise UserError("a polygon is within one pixel: give pixels, not fractions of the photo")
    if not (-photo.width <= left <= right <= 2 * photo.width and -photo.height <= top <= bottom <= 2 * photo.height):
        raise UserError(f"a polygon lies far outside the {photo.width}x{photo.height} photo")
    return from_mask(masks.from_polygons(polygons, photo.height, photo.width))


def from_picture(path: Path, photo: PhotoFile) -> Target:
    """A picture that is non-zero on the object. A transparent pixel is ground, whatever its colour."""
    with open_picture(path) as stored:
        if stored.format == "JPEG":
            raise UserError(f"{path} is a JPEG, whose noise would count as object: save masks as PNG")
        image = upright(stored)
        if image.size != (photo.width, photo.height):
            raise UserError(f"{path} is {image.width}x{image.height}, and its photo is {photo.width}x{photo.height}")
        if len(image.getbands()) == 1 and not image.has_transparency_data:
            return from_mask(masks.encode(np.asarray(image)))
        pixels = np.asarray(image.convert("RGBA"))
    opaque = pixels[..., 3] > 0
    painted = opaque & pixels[..., :3].any(axis=-1)
    return from_mask(masks.encode(painted if painted.any() or opaque.all() else opaque))


def from_box(box: Sequence[float], photo: PhotoFile) -> Target:
    box = list(map(float, box))
    x1, y1, x2, y2 = np.clip(box, 0, photo.size * 2).tolist()
    if not (x1 < x2 and y1 < y2):
        raise UserError(f"the box {box} covers none of the photo: give x1, y1, x2, y2 in pixels")
    if max(box) <= 1:
        raise UserError(f"the box {box} is within one pixel: give pixels, not fractions of the photo")
    return Target((x1, y1, x2, y2), None)


def from_mask(mask: Rle) -> Target:
    x1, y1, x2, y2 = masks.bounds(mask)
    if x1 == x2 or y1 == y2:
        raise NoPixel("an instance covers no pixel: its polygon is a line or is off the photo, or its mask is empty")
    return Target((x1, y1, x2, y2), mask)
