"""Run-length masks in COCO's encoding, and their measures. Only `decode` makes a dense array."""

from collections.abc import Sequence
from typing import TypedDict

import numpy as np
from pycocotools import mask as coco


class Rle(TypedDict):
    size: list[int]
    """Height and width."""
    counts: bytes


def encode(dense: np.ndarray) -> Rle:
    return coco.encode(np.asfortranarray(dense != 0, dtype=np.uint8))


def decode(mask: Rle) -> np.ndarray:
    return coco.decode(mask).view(bool)


def from_runs(runs: Sequence[int], height: int, width: int) -> Rle:
    """Runs go down the columns, and alternate between ground and object, ground first."""
    return coco.frPyObjects({"size": [height, width], "counts": list(runs)}, height, width)


def from_polygons(polygons: Sequence[np.ndarray], height: int, width: int) -> Rle:
    """One object from its parts, each of at least three (x, y) points in pixels."""
    return coco.merge(coco.frPyObjects([polygon.ravel().tolist() for polygon in polygons], height, width))


def from_ring(ring: np.ndarray, height: int, width: int) -> Rle:
    """The inside of a contour whose coordinates are fractions of the photo."""
    return from_polygons([ring * (width, height)], height, width)


def union(masks: Sequence[Rle], height: int, width: int) -> Rle:
    return coco.merge(list(masks)) if masks else from_runs([height * width], height, width)


def intersection(first: Rle, second: Rle) -> Rle:
    return coco.merge([first, second], intersect=True)


def area(mask: Rle) -> int:
    return int(coco.area(mask))


def bounds(mask: Rle) -> tuple[float, float, float, float]:
    """The tight box, as x1, y1, x2, y2 in pixels."""
    x, y, width, height = coco.toBbox(mask).tolist()
    return x, y, x + width, y + height


def iou(predictions: Sequence[Rle], targets: Sequence[Rle]) -> np.ndarray:
    """IoU of every pair, [predictions, targets]. No target is a crowd, however many parts it has."""
    if not predictions or not targets:
        return np.zeros((len(predictions), len(targets)))
    return coco.iou(list(predictions), list(targets), [False] * len(targets))


def covers(dense: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Whether each (x, y) point, in pixels, falls on the object. Points off the photo do not."""
    height, width = dense.shape
    x, y = np.moveaxis(np.floor(points).astype(int), -1, 0)
    return dense[y.clip(0, height - 1), x.clip(0, width - 1)] & (x >= 0) & (x < width) & (y >= 0) & (y < height)
