"""Pictures of samples and of contours."""

import textwrap
from collections.abc import Sequence
from itertools import cycle

import numpy as np
from PIL import Image, ImageDraw, ImageFont, ImageOps

from contour_rl.data import masks, outlines
from contour_rl.data.records import Prediction
from contour_rl.data.sample import Sample
from contour_rl.data.store import Dataset

TILE, CAPTION, GAP = 224, 36, 6
INKS = ("#ffffff", "#ff9d1c", "#ff7ad9", "#b6ff4d")
STEPS_SHOWN = 5

Tile = tuple[Image.Image, str]


def pick_examples(dataset: Dataset, numbers: np.ndarray, count: int = 6) -> list[Sample]:
    """The first expression with a target, from each of the first photos. They are not chosen by the result."""
    targeted = numbers[dataset.target_counts[numbers] > 0]
    _, firsts = np.unique(dataset.photo_of[targeted], return_index=True)
    return dataset.load(targeted[firsts[:count]])


def sample_sheet(samples: Sequence[Sample], columns: int = 6) -> Image.Image:
    """Each sample's targets, outlined on its photo."""
    tiles = [(_truth(sample), sample.expression + ("" if sample.targets else " (no target)")) for sample in samples]
    return _sheet([tiles[start : start + columns] for start in range(0, len(tiles), columns)])


def evolution_sheet(samples: Sequence[Sample], predictions: Sequence[Prediction]) -> Image.Image:
    """A row a sample: the truth, then the predicted contours on their way from the ellipse."""
    rows = []
    for sample, prediction in zip(samples, predictions, strict=True):
        row = [(_truth(sample), f"truth: {sample.expression}")]
        if not prediction.paths:
            row.append((_outlined(sample, []), "the model found no target"))
        else:
            for step in np.linspace(0, len(prediction.paths[0]) - 1, STEPS_SHOWN).round().astype(int):
                drawn = _outlined(sample, [[path[step]] for path in prediction.paths])
                row.append((drawn, f"step {step}" if step else "start: the ellipse in each box"))
        rows.append(row)
    return _sheet(rows)


def _truth(sample: Sample) -> Image.Image:
    objects = []
    for target in sample.targets:
        x1, y1, x2, y2 = target.box
        corners = np.array([(x1, y1), (x2, y1), (x2, y2), (x1, y2)])
        loops = outlines.trace(masks.decode(target.mask)) if target.mask else [corners]
        objects.append([loop / (sample.photo.width, sample.photo.height) for loop in loops])
    return _outlined(sample, objects)


def _outlined(sample: Sample, objects: Sequence[Sequence[np.ndarray]]) -> Image.Image:
    """`objects` are lists of loops, in fractions of the photo. They are drawn at twice the size, to smooth them."""
    image = ImageOps.contain(sample.photo.decode(), (2 * TILE, 2 * TILE))
    draw = ImageDraw.Draw(image)
    for loops, ink in zip(objects, cycle(INKS)):
        for loop in loops:
            points = (np.concatenate([loop, loop[:2]]) * image.size).ravel().tolist()
            draw.line(points, "black", width=7, joint="curve")
            draw.line(points, ink, width=4, joint="curve")
    return image.reduce(2)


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
