"""A COCO instances file, as the source of photos and objects for the readers that build on it."""

import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from contour_rl.data.errors import UserError
from contour_rl.data.importers import targets
from contour_rl.data.importers.entry import PhotoFile
from contour_rl.data.importers.job import Job
from contour_rl.data.sample import Target

SPECK_AREA = 10
"""COCO itself has objects that cover no pixel. One whose stated area is under this is no fault of the file."""


def compact_polygons(fields: dict[str, Any]) -> dict[str, Any]:
    """A hook for the JSON parser. As Python's lists of floats, COCO's polygons would take four times the memory."""
    if isinstance(polygons := fields.get("segmentation"), list):
        with suppress(TypeError, ValueError):  # The fault is reported with its record.
            fields["segmentation"] = [np.array(polygon, dtype=float) for polygon in polygons]
    return fields


def is_published(image: dict[str, Any]) -> bool:
    """Whether an image record is COCO's own."""
    return re.search(r"(cocodataset|mscoco)\.org", str(image.get("coco_url"))) is not None


def release_of(image: dict[str, Any]) -> str:
    """Such as `val2017`, where the record says so."""
    return match[1] if (match := re.search(r"/([a-z]+201[457])/", str(image.get("coco_url")))) else ""


class Instances:
    def __init__(self, job: Job, path: Path, document: Any) -> None:
        self._job, self.path = job, path
        self.images = self._by_id(document, "images")
        self.annotations = self._by_id(document, "annotations")

    def find_photos(self, image_ids: Iterable[Any], usual: Sequence[Path], subfolder: str) -> None:
        """Start checking the photos that will be asked for."""
        self._files = {
            key: self._job.photo(str(image.get("file_name")), usual, release_of(image) or subfolder)
            for key in dict.fromkeys(image_ids)
            if (image := self.images.get(key))
        }

    def is_in_displayed_frame(self) -> bool:
        """COCO's coordinates refer to the stored pixels. Some tools apply EXIF, which may show in the sizes given."""
        photos = [(file.result(), self.images[key]) for key, file in self._files.items() if not file.exception()]
        turned = [(photo, _size(image)) for photo, image in photos if photo.displayed().oriented]
        if self._job.choices.frame or not turned:
            return self._job.choices.frame == "displayed"
        if evidence := [stated != photo.size for photo, stated in turned if photo.size != photo.displayed().size]:
            return any(evidence)
        raise UserError(
            f"{self.path}: {turned[0][0].path} has an EXIF orientation: give --frame displayed if it was labelled "
            "as a viewer shows it, or --frame stored if as its pixels are stored"
        )

    def photo(self, image_id: Any, *, displayed: bool = False) -> PhotoFile:
        if image_id not in self.images:
            raise UserError(f"{self.path.name} has no image {image_id}")
        photo, stated = self._files[image_id].result(), _size(self.images[image_id])
        photo = photo.displayed() if displayed else photo
        if photo.size != stated:
            sizes = f"{photo.width}x{photo.height}, and {self.path.name} says {stated[0]!r}x{stated[1]!r}"
            raise UserError(f"{photo.path} is {sizes}")
        return photo

    def annotation(self, annotation_id: Any) -> dict[str, Any]:
        if annotation_id not in self.annotations:
            raise UserError(f"{self.path.name} has no annotation {annotation_id}")
        return self.annotations[annotation_id]

    def targets(self, annotations: Iterable[dict[str, Any]], photo: PhotoFile) -> tuple[Target, ...]:
        found = []
        for annotation in annotations:
            try:
                found.append(_target(annotation, photo))
            except UserError as error:
                if not (isinstance(error, targets.NoPixel) and annotation.get("area", SPECK_AREA) < SPECK_AREA):
                    raise UserError(f"annotation {annotation['id']}: {error}") from None
                self._job.skip("instances too small to cover a pixel", f"{self.path}, annotation {annotation['id']}")
        return tuple(found)

    def _by_id(self, document: Any, key: str) -> dict[Any, dict[str, Any]]:
        records: dict[Any, dict[str, Any]] = {}
        try:
            for record in document[key]:
                if records.setdefault(record["id"], record) is not record:
                    raise UserError(f"{self.path}: two of its {key} have the id {record['id']}")
        except (KeyError, TypeError):
            raise UserError(f"{self.path} must have a list of {key}, each with an id") from None
        return records


def _size(image: dict[str, Any]) -> tuple[Any, Any]:
    return image.get("width"), image.get("height")


def _target(annotation: dict[str, Any], photo: PhotoFile) -> Target:
    outline = annotation.get("segmentation")
    if outline and (not isinstance(outline, list) or any(map(np.size, outline))):  # Tools write none as [[]] too.
        return targets.from_segmentation(outline, photo)
    x, y, width, height = annotation["bbox"]
    return targets.from_box((x, y, x + width, y + height), photo)
