"""From each way of writing an object down to a checked target."""

from pathlib import Path
from typing import Any

import numpy as np
from PIL import ImageOps

from contour_rl.data import masks
from contour_rl.data.errors import UserError
from contour_rl.data.importers.entry import PhotoFile, open_picture
from contour_rl.data.masks import Rle
from contour_rl.data.sample import Target


def from_segmentation(segmentation: Any, photo: PhotoFile) -> Target:
    """COCO's polygons, which are the parts of one object, or either of its run-length forms."""
    if isinstance(segmentation, dict):
        return _target(_run_lengths(segmentation, photo))
    try:
        polygons = [np.array(polygon, dtype=float).reshape(-1, 2) for polygon in segmentation]
    except (TypeError, ValueError):
        raise UserError("a segmentation must be RLE, or a list of polygons like [[x1, y1, x2, y2, ...]]") from None
    # COCO itself has stray parts of one or two points, which cover nothing.
    polygons = [polygon for polygon in polygons if len(polygon) >= 3]
    if not polygons:
        raise UserError("a polygon needs at least three points")
    if max(polygon.max() for polygon in polygons) <= 1:
        raise UserError("a polygon is within one pixel: give pixels, not fractions of the photo")
    size = np.array([photo.width, photo.height])
    if not all((np.abs(polygon - size / 2) <= 1.5 * size).all() for polygon in polygons):
        raise UserError(f"a polygon lies far outside the {photo.width}x{photo.height} photo")
    return _target(masks.from_polygons(polygons, photo.height, photo.width))


def from_picture(path: Path, photo: PhotoFile) -> Target:
    """A picture that is non-zero on the object. A transparent pixel is ground, whatever its colour."""
    with open_picture(path) as (_, stored):
        if stored.format == "JPEG":
            raise UserError(f"{path} is a JPEG, whose noise would count as object: save masks as PNG")
        image = ImageOps.exif_transpose(stored)
        if image.size != (photo.width, photo.height):
            raise UserError(f"{path} is {image.width}x{image.height}, and its photo is {photo.width}x{photo.height}")
        if len(image.getbands()) == 1 and not image.has_transparency_data:
            return _target(masks.encode(np.asarray(image)))
        pixels = np.asarray(image.convert("RGBA"))
    opaque = pixels[..., 3] > 0
    painted = opaque & pixels[..., :3].any(axis=-1)
    return _target(masks.encode(painted if painted.any() or opaque.all() else opaque))


def from_box(box: tuple[float, float, float, float], photo: PhotoFile) -> Target:
    x1, y1, x2, y2 = np.clip(box, 0, (photo.width, photo.height) * 2).tolist()
    if x2 <= x1 or y2 <= y1:
        raise UserError(f"the box {list(box)} covers none of the photo: give x1, y1, x2, y2 in pixels")
    if max(box) <= 1:
        raise UserError(f"the box {list(box)} is within one pixel: give pixels, not fractions of the photo")
    return Target((x1, y1, x2, y2), None)


def _target(mask: Rle) -> Target:
    if not masks.area(mask):
        raise UserError("an instance covers no pixel; coordinates are in pixels, and no target is `instances: []`")
    return Target(masks.bounds(mask), mask)


def _run_lengths(segmentation: dict[str, Any], photo: PhotoFile) -> Rle:
    size, counts = [photo.height, photo.width], segmentation.get("counts")
    if segmentation.get("size") != size:
        raise UserError(f"an RLE's size is {segmentation.get('size')}, and the photo's [height, width] is {size}")
    runs = _decompress(counts) if isinstance(counts, str) else counts
    if not isinstance(runs, list) or not all(type(run) is int and run >= 0 for run in runs):
        raise UserError("an RLE's counts must be COCO's compressed string, or a list of run lengths")
    if sum(runs) != photo.height * photo.width:
        raise UserError(f"an RLE's counts add up to {sum(runs):,}, not to the photo's {size[0] * size[1]:,} pixels")
    return masks.from_runs(runs, *size)


def _decompress(text: str) -> list[int]:
    """pycocotools does not show a string's runs, and hangs or gives garbage if they don't fill the photo.

    A number is five bits a character, low bits first, in two's complement. From the fourth on, it is the difference
    from the run before last.
    """
    runs: list[int] = []
    value = bits = 0
    for character in text:
        code = ord(character) - ord("0")
        value, bits = value | (code & 0x1F) << bits, bits + 5
        if not code & 0x20:
            value -= (code & 0x10) << (bits - 4)
            runs.append(value + (runs[-2] if len(runs) > 2 else 0))
            value = bits = 0
    return runs
