"""Run-length masks in COCO's encoding, and their measures. Most need no dense array."""

import math
from collections.abc import Sequence
from typing import Any, TypedDict

import numpy as np
from pycocotools import mask as coco

from contour_rl.data.errors import UserError

BOUNDARY_SHARE = 0.02


class Rle(TypedDict):
    size: list[int]
    """Height and width."""
    counts: bytes


def encode(dense: np.ndarray) -> Rle:
    return coco.encode(np.asfortranarray(dense != 0, dtype=np.uint8))


def decode(mask: Rle) -> np.ndarray:
    return coco.decode(mask).view(bool)


def decode_all(masks: Sequence[Rle], height: int, width: int) -> np.ndarray:
    """[masks, height, width]"""
    return np.moveaxis(coco.decode(list(masks)).view(bool), -1, 0) if masks else np.zeros((0, height, width), bool)


def from_runs(runs: Sequence[int], height: int, width: int) -> Rle:
    """Runs go down the columns, and alternate between ground and object, ground first."""
    return coco.frPyObjects({"size": [height, width], "counts": list(runs)}, height, width)


def from_json(written: Any, height: int, width: int) -> Rle:
    """Either of COCO's run-length forms. pycocotools hangs or gives garbage if the runs don't fill the photo."""
    size, counts = (written.get(key) if isinstance(written, dict) else None for key in ("size", "counts"))
    if size != [height, width]:
        raise UserError(f"an RLE's size is {size}, and the photo's [height, width] is {[height, width]}")
    runs = _decompress(counts) if isinstance(counts, str) else counts
    if not isinstance(runs, list) or set(map(type, runs)) != {int} or min(runs) < 0:
        raise UserError("an RLE's counts must be COCO's compressed string, or a list of run lengths")
    if sum(runs) != height * width:
        raise UserError(f"an RLE's counts add up to {sum(runs):,}, not to the photo's {height * width:,} pixels")
    return from_runs(runs, height, width)


def to_json(mask: Rle) -> dict[str, Any]:
    return {"size": [int(side) for side in mask["size"]], "counts": mask["counts"].decode()}


def from_polygons(polygons: Sequence[np.ndarray], height: int, width: int) -> Rle:
    """One object from its parts, each of at least three (x, y) points in pixels."""
    return coco.merge(coco.frPyObjects([polygon.ravel() for polygon in polygons], height, width))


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


def boundary_iou(first: Rle, second: Rle) -> float:
    """A boundary is a mask less its erosion by 2% of the photo's diagonal. Off the photo is ground."""
    depth = max(1, round(BOUNDARY_SHARE * math.hypot(*first["size"])))
    x1, y1, x2, y2 = map(int, bounds(union([first, second], *first["size"])))
    crops = (decode(mask).T[x1:x2, y1:y2] for mask in (first, second))
    a, b = (crop & ~_eroded(crop, depth) for crop in crops)
    return int(np.count_nonzero(a & b)) / max(1, int(np.count_nonzero(a | b)))


def _eroded(dense: np.ndarray, depth: int) -> np.ndarray:
    """By a square. Each round doubles the window, which is many times faster than scipy's filter."""
    kept, window = np.pad(dense, depth), 1
    while step := min(window, 2 * depth + 1 - window):
        kept = kept[step:] & kept[:-step]
        kept, window = kept[:, step:] & kept[:, :-step], window + step
    return kept


def box_iou(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Of every pair of x1, y1, x2, y2 boxes, [first, second]."""
    a, b = first[:, None], second[None]
    both = (np.minimum(a[..., 2:], b[..., 2:]) - np.maximum(a[..., :2], b[..., :2])).clip(min=0).prod(axis=-1)
    return both / ((a[..., 2:] - a[..., :2]).prod(axis=-1) + (b[..., 2:] - b[..., :2]).prod(axis=-1) - both)


def covers(dense: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Whether each (x, y) point, in pixels, falls on the object. Points off the photo do not."""
    height, width = dense.shape
    x, y = np.moveaxis(np.floor(points).astype(int), -1, 0)
    return dense[y.clip(0, height - 1), x.clip(0, width - 1)] & (x >= 0) & (x < width) & (y >= 0) & (y < height)


def _decompress(text: str) -> list[int] | None:
    """pycocotools does not show a string's runs.

    A number is five bits a character, low bits first, in two's complement, and a sixth bit says that more follow.
    From the fourth on, it is the difference from the run before last.
    """
    codes = np.frombuffer(text.encode(errors="replace"), np.uint8).astype(np.int64) - ord("0")
    if not len(codes) or codes.min() < 0 or codes.max() >= 64 or codes[-1] >= 32:
        return None
    ends = np.flatnonzero(codes < 32)
    starts = np.concatenate([[0], ends[:-1] + 1])
    lengths = ends + 1 - starts
    runs = np.add.reduceat((codes & 31) << 5 * (np.arange(len(codes)) - starts.repeat(lengths)), starts)
    runs -= (codes[ends] >> 4) << 5 * lengths
    runs[1::2], runs[2::2] = runs[1::2].cumsum(), runs[2::2].cumsum()
    return runs.tolist()
