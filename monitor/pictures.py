"""Sheets of small pictures with captions."""

import textwrap
from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageColor, ImageDraw, ImageFont

from contour_rl.data import masks, outlines
from contour_rl.data.masks import Rle
from contour_rl.data.records import Evidence, Prediction
from contour_rl.data.sample import Sample
from contour_rl.data.segmentation import Segmentation
from contour_rl.data.store import Dataset
from contour_rl.monitor.overlays import INKS, Objects, draw_outlines
from contour_rl.monitor.rollouts import Row

TILE, CAPTION, GAP = 224, 36, 6
COLUMNS, EXAMPLES, STEPS_SHOWN, ROLLOUTS_SHOWN = 6, 6, 5, 8
MATCH_INK = (40, 110, 255)
DARKEST = 0.15

Tile = tuple[Image.Image, str]


def pick_examples(dataset: Dataset, numbers: np.ndarray) -> list[Sample]:
    """The first expression with a target, from each of the first photos. They are not chosen by the result."""
    targeted = numbers[dataset.target_counts[numbers] > 0]
    _, firsts = np.unique(dataset.photo_of[targeted], return_index=True)
    return dataset.load(targeted[firsts[:EXAMPLES]])


def sample_sheet(samples: Sequence[Sample]) -> Image.Image:
    """Each sample's targets, outlined on its photo."""
    return _sheet(_in_rows([_truth(sample, _backdrop(sample.photo.decode())) for sample in samples]))


def evolution_sheet(samples: Sequence[Sample], predictions: Sequence[Prediction]) -> Image.Image:
    """A row a sample: the truth, then the predicted contours on their way from the ellipse, or SSVG's maps."""
    rows = []
    for sample, prediction in zip(samples, predictions, strict=True):
        backdrop = _backdrop(sample.photo.decode())
        evidence = prediction.evidence
        shown = _maps(backdrop, prediction.masks, evidence) if evidence else _steps(backdrop, prediction.paths)
        rows.append([_truth(sample, backdrop, "truth: "), *shown])
    return _sheet(rows)


def steps_strip(photo: Image.Image, found: Segmentation) -> Image.Image:
    return _sheet([_steps(_backdrop(photo), [path / found.size for path in found.steps])])


def evidence_strip(photo: Image.Image, found: Segmentation, evidence: Evidence) -> Image.Image:
    return _sheet([_maps(_backdrop(photo), found.rles, evidence)])


def worst_sheet(cases: Sequence[tuple[Sample, Prediction, float]]) -> Image.Image:
    """Pairs of the truth and the prediction, whose IoU is given."""
    tiles = []
    for sample, prediction, iou in cases:
        backdrop = _backdrop(sample.photo.decode())
        drawn = _outlined(backdrop, [_loops(mask) for mask in prediction.masks])
        caption = f"predicted: {'' if prediction.masks else 'no target, '}IoU {iou:.2f}, id {sample.id}"
        tiles += [_truth(sample, backdrop, "truth: "), (drawn, caption)]
    return _sheet(_in_rows(tiles))


def group_pictures(sample: Sample, rows: Sequence[Row]) -> dict[str, Image.Image]:
    """The truth, and the logged rollouts of a group by rank, each with its credits and its plan."""
    backdrop = _backdrop(sample.photo.decode())
    tiles = {"0_truth": _truth(sample, backdrop, "truth: ")}
    for rank, row in enumerate(sorted(rows, key=lambda row: -row["reward"])[:ROLLOUTS_SHOWN], start=1):
        credits = " ".join(f"{credit:.2f}" for credit in row["credits"])
        caption = f"credits {credits}" if credits else "no target" + " (injected)" * row["injected"]
        drawn = _with_plan(_logged(sample, backdrop, row), row["plan"])
        tiles[f"{rank}_ranked"] = drawn, f"reward {row['reward']:.3g}, {caption}"
    return {name: _sheet([[tile]]) for name, tile in tiles.items()}


def disagreement_sheet(cases: Sequence[tuple[Sample, Sequence[tuple[Row, float]]]]) -> Image.Image:
    """For each sample, the truth and two logged rollouts with their new rewards."""
    tiles = []
    for sample, pair in cases:
        tiles.append(_truth(sample, backdrop := _backdrop(sample.photo.decode()), "truth: "))
        tiles += [(_logged(sample, backdrop, row), f"logged {row['reward']:.3g}, new {new:.3g}") for row, new in pair]
    return _sheet(_in_rows(tiles))


def _logged(sample: Sample, backdrop: Image.Image, row: Row) -> Image.Image:
    return _outlined(backdrop, [[np.reshape(ring, (-1, 2)) / sample.scale[:2]] for ring in row["contours"]])


def _with_plan(tile: Image.Image, plan: Sequence[Sequence[float]]) -> Image.Image:
    """In a corner: a row for each instance and a column for each target, headed by its ink. Blue is a match."""
    if not np.size(plan):
        return tile
    inks = np.array([ImageColor.getrgb(ink) for ink in INKS])
    cells = np.pad(np.clip(plan, 0, 1), ((1, 0), (1, 0)))[..., None] * MATCH_INK
    cells[1:, 0], cells[0, 1:] = (np.resize(inks, (count, 3)) for count in np.shape(plan))
    side = max(2, min(16, TILE // 2 // max(cells.shape[:2])))
    pixels = cells.repeat(side, axis=0).repeat(side, axis=1)
    pixels[side - 1 :: side] = pixels[:, side - 1 :: side] = 90
    tile.paste(Image.fromarray(pixels.astype(np.uint8)))
    return tile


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


def _maps(backdrop: Image.Image, found: Sequence[Rle], evidence: Evidence) -> list[Tile]:
    """The photo is dark where a map is at its lowest, and lit where it is at its highest."""
    tiles = []
    for part, values in (("subject", evidence.subject_map), ("context", evidence.context_map)):
        shares = DARKEST + (1 - DARKEST) * (values - values.min()) / max(np.ptp(values), 1e-6)
        light = Image.fromarray((255 * shares).astype(np.uint8)).resize(backdrop.size, Image.Resampling.BILINEAR)
        caption = f"{part} ({values.min():.2f} to {values.max():.2f}): {evidence.parse[part]}"
        lit = Image.composite(backdrop, Image.new("RGB", backdrop.size), light)
        tiles.append((lit.reduce(2), caption if values.any() else f"no {part} map"))
    caption = "predicted" if evidence.confidence is None else f"predicted, confidence {evidence.confidence:.2f}"
    return [*tiles, (_outlined(backdrop, list(map(_loops, found))), caption if found else "the model found no target")]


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
