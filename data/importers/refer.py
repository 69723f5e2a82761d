"""The layout of the `refer` toolkit: RefCOCO, RefCOCO+ and RefCOCOg."""

import json
import pickle
from collections.abc import Callable, Iterator
from functools import cache, partial
from pathlib import Path
from typing import Any, NoReturn

from contour_rl.data.errors import UserError
from contour_rl.data.importers import targets
from contour_rl.data.importers.entry import Entry, PhotoFile, at, clean_expression

REFS = ("refs(umd).p", "refs(unc).p")
"""The `google` files beside these share photos between their splits, and are not read."""
PHOTO_FOLDERS = ("images/mscoco/images/train2014", "images/train2014", "../coco/images/train2014")


def find_refs(folder: Path) -> list[Path]:
    """The refs file of each set, where `folder` is one set or the root of several."""
    sets = [folder.resolve(), *sorted(path for path in folder.resolve().iterdir() if path.is_dir())]
    found = ([one / name for name in REFS if (one / name).is_file()] for one in sets)
    return [files[0] for files in found if files]


def read_refer(refs_files: list[Path], images: Path | None) -> Iterator[Entry]:
    inspect = cache(partial(PhotoFile.inspect, oriented=False))
    for refs in refs_files:
        yield from _read_set(refs, images or _find_photos(refs.parent.parent), inspect)


def _read_set(refs: Path, photos: Path, inspect: Callable[[Path], PhotoFile]) -> Iterator[Entry]:
    name, instances = refs.parent.name, refs.with_name("instances.json")
    try:
        coco = json.loads(instances.read_bytes())
        records = {record["id"]: record for record in coco["images"]}
        annotations = {annotation["id"]: annotation for annotation in coco["annotations"]}
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise UserError(f"{instances} can't be read as COCO instances: {error!r}") from None
    for index, ref in enumerate(_unpickle(refs)):
        with at(f"{refs}, record {index}"):
            try:
                record = records[ref["image_id"]]  # The ref's own file_name names no file.
                photo = inspect(photos / record["file_name"])
                if (photo.width, photo.height) != (record["width"], record["height"]):
                    size = f"{record['width']}x{record['height']}"
                    raise UserError(f"{photo.path} is {photo.width}x{photo.height}, and {instances.name} says {size}")
                found = (targets.from_segmentation(annotations[ref["ann_id"]]["segmentation"], photo),)
                for sentence in ref["sentences"]:
                    expression = clean_expression(sentence["sent"] or sentence["raw"])
                    yield Entry(f"{name}/{sentence['sent_id']}", photo, expression, f"{name}/{ref['split']}", found)
            except (KeyError, TypeError) as error:
                raise UserError(f"a field is missing, or an id is not in {instances.name}: {error}") from None


def _find_photos(root: Path) -> Path:
    for place in PHOTO_FOLDERS:
        if (root / place).is_dir():
            return root / place
    raise UserError(f"the photos are not in {root / PHOTO_FOLDERS[0]}: say where they are with --images")


class _PlainUnpickler(pickle.Unpickler):
    """Lists, dicts, strings and numbers need no global, and a global is how a pickle runs code."""

    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError(f"it asks for {module}.{name}, and only plain data is read")


def _unpickle(path: Path) -> list[Any]:
    try:
        with path.open("rb") as file:
            return list(_PlainUnpickler(file, encoding="utf-8").load())
    except (pickle.UnpicklingError, EOFError, ValueError, TypeError) as error:
        raise UserError(f"{path} can't be read: {error}") from None
