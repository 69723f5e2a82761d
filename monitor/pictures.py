"""Sheets of small pictures with captions."""

import textwrap
from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from contour_rl.data import masks, outlines
from contour_rl.data.masks import Rle
from contour_rl.data.records import Prediction
from contour_rl.data.sample import Sample
from contour_rl.data.segmentation import Segmentation
from contour_rl.data.store import Dataset
from contour_rl.monitor.overlays import Objects, draw_outlines

TILE, CAPTION, GAP = 224, 36, 6
COLUMNS, STEPS_SHOWN = 6, 5

Tile = tuple[Image.Image, str]


def pick_examples(dataset: Dataset, numbers: np.ndarray, count: int = 6) -> list[Sample]:
    """The first expression with a target, from each of the first photos. They are not chosen by the result."""
    targeted = numbers[dataset.target_counts[numbers] > 0]
    _, firsts = np.unique(dataset.photo_of[targeted], return_index=True)
    return dataset.load(targeted[firsts[:count]])


def sample_sheet(samples: Sequence[Sample]) -> Image.Image:
    """Each sample's targets, outlined on its photo."""
    return _sheet(_in_rows([_truth(sample, _backdrop(sample.photo.decode())) for sample in samples]))


def evolution_sheet(samples: Sequence[Sample], predictions: Sequence[Prediction]) -> Image.Image:
    """A row a sample: the truth, then the predicted contours on their way from the ellipse."""
    rows = []
    for sample, prediction in zip(samples, predictions, strict=True):
        backdrop = _backdrop(sample.photo.decode())
        rows.append([_truth(sample, backdrop, "truth: "), *_steps(backdrop, prediction.paths)])
    return _sheet(rows)


def steps_strip(photo: Image.Image, found: Segmentation) -> Image.Image:
    return _sheet([_steps(_backdrop(photo), [path / found.size for path in found.steps])])


def worst_sheet(cases: Sequence[tuple[Sample, Prediction, float]]) -> Image.Image:
    """Pairs of the truth and the prediction, whose IoU is given."""
    tiles = []
    for sample, prediction, iou in cases:
        backdrop = _backdrop(sample.photo.decode())
        drawn = _outlined(backdrop, [_loops(mask) for mask in prediction.masks])
        caption = f"predicted: {'' if prediction.masks else 'no target, '}IoU {100 * iou:.0f}, id {sample.id}"
        tiles += [_truth(sample, backdrop, "truth: "), (drawn, caption)]
    return _sheet(_in_rows(tiles))


def _steps(backdrop: Image.Image, paths: Sequence[np.ndarray]) -> list[Tile]:
    if not paths:
        return [(_outlined(backdrop, []), "the model found no target")]
    steps = np.linspace(0, len(paths[0]) - 1, STEPS_SHOWN).round().astype(int)
    return [
        (
            _outlined(backdrop, [[path[step]] for path in paths]),
            f"step {step}" if step else "start: ellipses in the boxes",
        )
        for step in steps
    ]


def _truth(sample: Sample, backdrop: Image.Image, label: str = "") -> Tile:
    objects = [
        _loops(target.mask) if target.mask else [box[[0, 1, 2, 1, 2, 3, 0, 3]].reshape(4, 2)]
        for target, box in zip(sample.targets, sample.boxes, strict=True)
    ]
    return _outlined(backdrop, objects), label + sample.expression + ("" if objects else " (no target)")


def _loops(mask: Rle) -> list[np.ndarray]:
    return [loop / mask["size"][::-1] for loop in outlines.trace(masks.decode(mask))] if masks.area(mask) else []


def _backdrop(photo: Image.Image) -> Image.Image:
    """Twice a tile's size, so that outlines come out smooth."""
    size = [max(2, round(2 * TILE * side / max(photo.size))) for side in photo.size]
    return photo.resize(size, reducing_gap=2)


def _outlined(backdrop: Image.Image, objects: Objects) -> Image.Image:
    draw_outlines(image := backdrop.copy(), objects, width=4)
    return image.reduce(2)


def _in_rows(tiles: Sequence[Tile]) -> list[Sequence[Tile]]:
    return [tiles[start : start + COLUMNS] for start in range(0, len(tiles), COLUMNS)]


def _sheet(rows: Sequence[Sequence[Tile]]) -> Image.Image:
    across, down = TILE + GAP, TILE + CAPTION
    sheet = Image.new("RGB", (GAP + across * max(map(len, rows)), GAP + down * len(rows)), "white")
    draw, font = ImageDraw.Draw(sheet), ImageFont.load_default(13)
    for y, row in enumerate(rows):
        for x, (image, caption) in enumerate(row):
            left, top = GAP + x * across, GAP + y * down
            sheet.paste(image, (left + (TILE - image.width) // 2, top + TILE - image.height))
            draw.text((left, top + TILE + 2), textwrap.fill(caption, 36, max_lines=2), "black", font, spacing=1)
    return sheet
