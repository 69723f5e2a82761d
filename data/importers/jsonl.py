"""Our own JSONL: one expression a line, with paths relative to the file."""

import difflib
from collections.abc import Iterator
from functools import cache, partial
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from contour_rl.data.errors import UserError
from contour_rl.data.importers import targets
from contour_rl.data.importers.entry import MAX_TARGETS, Entry, PhotoFile, at, clean_expression
from contour_rl.data.sample import Target

OBJECT_WORDS = {
    *("segmentation", "segmentations", "mask", "masks", "polygon", "polygons"),
    *("box", "boxes", "bbox", "bboxes", "annotations", "objects", "target", "targets"),
}


class Instance(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)

    segmentation: Any = None
    mask: str | None = None
    box: tuple[float, float, float, float] | None = None


class Line(BaseModel):
    model_config = ConfigDict(extra="allow", coerce_numbers_to_str=True)

    id: str | None = None
    image: str
    expression: str
    split: str | None = None
    instances: list[Instance] | None = Field(default=None, max_length=MAX_TARGETS)


def read_jsonl(path: Path, images: Path | None, id_prefix: str = "") -> Iterator[Entry]:
    """A line with no id gets `id_prefix` and its number."""
    inspect = cache(partial(PhotoFile.inspect, oriented=True))
    for number, text in _lines(path):
        with at(f"{path}, line {number}"):
            line = _parse(text)
            photo = inspect((images or path.parent) / _portable(line.image))
            found = tuple(_target(instance, photo, path.parent) for instance in line.instances or ())
            expression, split = clean_expression(line.expression), (line.split or "").strip()
        split = "train" if split.lower() in ("", "train") else split
        yield Entry(line.id or f"{id_prefix}{number}", photo, expression, split, found, line.model_extra or {})


def _lines(path: Path) -> Iterator[tuple[int, str]]:
    try:
        with path.open(encoding="utf-8-sig") as file:
            yield from ((number, text) for number, text in enumerate(file, start=1) if text.strip())
    except UnicodeDecodeError:
        raise UserError(f"{path} is not UTF-8 text: save it as UTF-8") from None


def _parse(text: str) -> Line:
    try:
        line = Line.model_validate_json(text)
    except ValidationError as error:
        first = error.errors()[0]
        if not first["loc"]:
            reason = first["msg"].replace("at line 1 column", "at column")
            raise UserError(f"each line must be one whole JSON object ({reason})") from None
        raise UserError(f"{'.'.join(map(str, first['loc']))}: {first['msg']}") from None
    # A misspelt key must not turn an object into a no-target sample, or an evaluation sample into a training one.
    for key in line.model_extra or {}:
        if "instances" not in line.model_fields_set and key.lower() in OBJECT_WORDS:
            raise UserError(
                f'it has {key} but no instances: list objects as "instances": [{{"mask": ...}}], or give []'
            )
        for meant in difflib.get_close_matches(key.lower(), {"instances", "split"} - line.model_fields_set, cutoff=0.8):
            raise UserError(f"unknown key {key}: did you mean {meant}? If not, give both")
    return line


def _target(instance: Instance, photo: PhotoFile, folder: Path) -> Target:
    if instance.segmentation is not None and instance.mask is not None:
        raise UserError("an instance has both a segmentation and a mask: keep one")
    if instance.segmentation is not None:
        return targets.from_segmentation(instance.segmentation, photo)
    if instance.mask is not None:
        return targets.from_picture(folder / _portable(instance.mask), photo)
    if instance.box is not None:
        return targets.from_box(instance.box, photo)
    raise UserError("an instance needs a segmentation, a mask or a box")


def _portable(path: str) -> str:
    return path.replace("\\", "/")
