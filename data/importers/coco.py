"""COCO instances JSON, from COCO or from a labelling tool. A category's name is the expression for its objects."""

import zlib
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from contour_rl.data.errors import UserError
from contour_rl.data.importers.entry import Entry
from contour_rl.data.importers.instances import Instances, is_published
from contour_rl.data.importers.job import Job
from contour_rl.data.importers.naming import split_of
from contour_rl.data.sample import clean_expression
from contour_rl.data.seeds import stream

PRESENT_PER_ABSENT = 3
"""A photo gets one no-target expression for this many categories that it shows, and at least one."""


def read_coco(job: Job, path: Path, document: dict[str, Any]) -> Iterator[Entry]:
    instances, split = Instances(job, path, document), split_of(path.parent, path.stem, job.choices.split)
    by_image = _by_image_and_name(instances, document.get("categories"))
    # A category that is never used may be a heading, as in Roboflow's exports.
    names = sorted({name for by_name in by_image.values() for name in by_name})
    published = all(map(is_published, instances.images.values()))
    crowds_are_objects = not published and _crowds_are_objects(job, instances)
    kept = [key for key in instances.images if key in by_image or published or job.keeps_unlabelled(_place(path, key))]

    subset, here, above = path.stem.removeprefix("instances_"), path.parent, path.resolve().parent.parent
    usual = [above / subset, above / "images" / subset, here, here / "images", here / "data", above / "images", above]
    instances.find_photos(kept, [folder for folder in usual if folder.is_dir()], subset)
    displayed = not published and instances.is_in_displayed_frame()
    for key in kept:
        with job.record(_place(path, key)):
            photo, present, found = instances.photo(key, displayed=displayed), by_image[key], {}
            for name, annotations in present.items():
                if not crowds_are_objects and any(annotation.get("iscrowd") for annotation in annotations):
                    job.skip("instances of a category with a crowd in the photo", _place(path, key), len(annotations))
                elif own := instances.targets(annotations, photo):
                    found[name] = own
            absent = [name for name in names if name not in present]
            order = stream("absent", zlib.crc32(str(key).encode())).permutation(len(absent))
            found |= {absent[index]: () for index in order[: max(1, len(present) // PRESENT_PER_ABSENT)]}
            yield from [
                Entry(f"{split}/{path.stem}/{key}/{name}", photo, name, split, own) for name, own in found.items()
            ]


def _place(path: Path, image_id: Any) -> str:
    return f"{path}, image {image_id}"


def _by_image_and_name(instances: Instances, categories: Any) -> dict[Any, dict[str, list[dict[str, Any]]]]:
    try:
        names = {category["id"]: clean_expression(str(category["name"])) for category in categories}
    except (KeyError, TypeError, UserError):
        raise UserError(f"{instances.path} must have a list of categories, each with an id and a name") from None
    by_image: dict[Any, dict[str, list[dict[str, Any]]]] = defaultdict(dict)
    for key, annotation in instances.annotations.items():
        for field, known in (("image_id", instances.images), ("category_id", names)):
            if isinstance(value := annotation.get(field), list | dict) or value not in known:
                raise UserError(f"{instances.path}, annotation {key}: its {field} {value!r} is not in the file")
        by_image[annotation["image_id"]].setdefault(names[annotation["category_id"]], []).append(annotation)
    return by_image


def _crowds_are_objects(job: Job, instances: Instances) -> bool:
    crowd = next((key for key, annotation in instances.annotations.items() if annotation.get("iscrowd")), None)
    if crowd is not None and job.choices.crowds is None:
        raise UserError(
            f"{instances.path}, annotation {crowd} has iscrowd: give --crowds objects if that marks one object "
            "drawn with a brush, as in CVAT, or --crowds skip if it marks a crowd"
        )
    return job.choices.crowds == "objects"
