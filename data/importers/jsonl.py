"""Our own JSONL: one expression a line, with paths relative to the file."""

import difflib
from collections.abc import Callable
from functools import lru_cache
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, Field

from contour_rl.data.errors import UserError
from contour_rl.data.importers import targets
from contour_rl.data.importers.entry import MAX_TARGETS, Entry, PhotoFile
from contour_rl.data.jsonlines import validated
from contour_rl.data.sample import Target, clean_expression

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


def read_line(fields: dict[str, Any], default_id: str, folder: Path, find: Callable[[str], PhotoFile]) -> Entry:
    line = validated(Line, fields)
    _refuse_misspellings(frozenset(fields))
    expression, photo = clean_expression(line.expression), find(line.image).displayed()
    found = tuple(_target(instance, photo, folder) for instance in line.instances or ())
    own_set, slash, split = (line.split or "").strip().rpartition("/")
    split = own_set + slash + ("train" if split.lower() in ("", "train") else split)
    return Entry(line.id or default_id, photo, expression, split, found, line.model_extra or {})


@lru_cache
def _refuse_misspellings(keys: frozenset[str]) -> None:
    """A misspelt key must not turn an object into a no-target sample, or an evaluation sample into a training one."""
    for key in sorted(keys - Line.model_fields.keys()):
        if "instances" not in keys and key.lower() in OBJECT_WORDS:
            raise UserError(
                f'it has {key} but no instances: list objects as "instances": [{{"mask": ...}}], or give []'
            )
        for meant in difflib.get_close_matches(key.lower(), {"instances", "split"} - keys, cutoff=0.8):
            raise UserError(f"unknown key {key}: did you mean {meant}? If not, give both")


def _target(instance: Instance, photo: PhotoFile, folder: Path) -> Target:
    if instance.segmentation is not None and instance.mask is not None:
        raise UserError("an instance has both a segmentation and a mask: keep one")
    if instance.segmentation is not None:
        return targets.from_segmentation(instance.segmentation, photo)
    if instance.mask is not None:
        return targets.from_picture(folder / instance.mask.replace("\\", "/"), photo)
    if instance.box is not None:
        return targets.from_box(instance.box, photo)
    raise UserError("an instance needs a segmentation, a mask or a box")
