"""LabelMe: one JSON file a photo, in the frame that a viewer shows. A label is the expression for its objects."""

import base64
import io
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from pydantic import BaseModel, ConfigDict, Field

from contour_rl.data import masks
from contour_rl.data.errors import UserError, at
from contour_rl.data.folders import read_json
from contour_rl.data.importers import targets
from contour_rl.data.importers.entry import MAX_TARGETS, Entry, PhotoFile
from contour_rl.data.importers.job import Job
from contour_rl.data.importers.naming import split_in, split_of
from contour_rl.data.jsonlines import validated
from contour_rl.data.sample import Target, clean_expression

AREAS = ("polygon", "rectangle", "oriented_rectangle", "circle", "mask", None)
CIRCLE = np.exp(2j * np.pi * np.arange(90) / 90).view(float).reshape(-1, 2)


class Shape(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False, coerce_numbers_to_str=True)

    label: str
    points: list[tuple[float, float]] = Field(min_length=1)
    shape_type: str | None = None
    group_id: str | None = None
    mask: str | None = None


class Sheet(BaseModel):
    imagePath: str
    imageWidth: int | None = None
    imageHeight: int | None = None
    shapes: list[Shape] = Field(max_length=MAX_TARGETS)


def is_labelme(document: Any) -> bool:
    return isinstance(document, dict) and "shapes" in document


def read_labelme(job: Job, paths: Sequence[Path], root: Path) -> Iterator[Entry]:
    """The files below `root` are one set. Labels are free text, so one that a photo lacks says nothing of it."""
    own_set, _, own_split = split_of(root, given=job.choices.split).rpartition("/")
    labels: set[str] = set()
    blank: list[tuple[Path, PhotoFile]] = []

    def entry(path: Path, photo: PhotoFile, label: str, found: Sequence[Target]) -> Entry:
        below = path.relative_to(root)
        name = f"{own_set}/{job.choices.split or split_in(str(below.parent)) or own_split}"
        return Entry(f"{name}/{below.with_suffix('').as_posix()}/{label}", photo, label, name, tuple(found))

    for path in paths:
        with job.record(str(path)):
            if not is_labelme(document := read_json(path)):
                job.skip("JSON files that are not LabelMe's", str(path))
                continue
            sheet = validated(Sheet, document)
            photo = _photo(job, path, sheet)
            if not sheet.shapes:
                blank.append((path, photo))
            objects = _objects(job, path, sheet, photo)
            labels.update(objects)
            yield from [entry(path, photo, label, found) for label, found in objects.items()]
    for index, (path, photo) in enumerate(blank):
        if job.keeps_unlabelled(str(path)) and labels:
            yield entry(path, photo, sorted(labels)[index % len(labels)], ())


def _photo(job: Job, path: Path, sheet: Sheet) -> PhotoFile:
    photo = job.photo(sheet.imagePath, [path.parent]).result().displayed()
    if sheet.imageWidth and (sheet.imageWidth, sheet.imageHeight) != photo.size:
        stated = f"{sheet.imageWidth}x{sheet.imageHeight}"
        raise UserError(f"{photo.path} is {photo.width}x{photo.height}, and it was labelled at {stated}")
    return photo


def _objects(job: Job, path: Path, sheet: Sheet, photo: PhotoFile) -> dict[str, list[Target]]:
    """Shapes with one label and one `group_id` are the parts of one object."""
    parts: dict[tuple[str, str | int], list[Target]] = {}
    for index, shape in enumerate(sheet.shapes):
        if shape.shape_type not in AREAS:
            job.skip("shapes with no area, such as points and lines", f"{path}, shape {index}")
            continue
        with at(f"shape {index}"):
            key = clean_expression(shape.label), index if shape.group_id is None else shape.group_id
            parts.setdefault(key, []).append(_part(shape, photo))
    objects: dict[str, list[Target]] = {}
    for (label, _), own in parts.items():
        objects.setdefault(label, []).append(_joined(own, photo))
    return objects


def _part(shape: Shape, photo: PhotoFile) -> Target:
    points = np.array(shape.points)
    if shape.shape_type == "rectangle":
        return targets.from_box((*points.min(axis=0), *points.max(axis=0)), photo)
    if shape.shape_type == "circle":
        return targets.from_segmentation([points[0] + np.linalg.norm(points[-1] - points[0]) * CIRCLE], photo)
    if shape.shape_type != "mask":
        return targets.from_segmentation([points], photo)
    whole = Image.new("L", photo.size)
    try:
        patch = Image.open(io.BytesIO(base64.b64decode(shape.mask or "")), formats=["PNG"])
        whole.paste(patch.convert("L"), tuple(points[0].astype(int).tolist()))
    except (OSError, ValueError, OverflowError, Image.DecompressionBombError):
        raise UserError("its mask is not a PNG in base64") from None
    return targets.from_mask(masks.encode(np.asarray(whole)))


def _joined(parts: Sequence[Target], photo: PhotoFile) -> Target:
    """A rectangle grouped with outlines is their box, and adds nothing to them."""
    if outlines := [part.mask for part in parts if part.mask]:
        return targets.from_mask(masks.union(outlines, photo.height, photo.width))
    boxes = np.array([part.box for part in parts])
    return targets.from_box((*boxes[:, :2].min(axis=0), *boxes[:, 2:].max(axis=0)), photo)
