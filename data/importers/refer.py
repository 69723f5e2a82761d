"""The layout of the `refer` toolkit: RefCOCO, RefCOCO+, RefCOCOg and gRefCOCO."""

import pickle
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NoReturn

from contour_rl.data.errors import UserError
from contour_rl.data.folders import read_json
from contour_rl.data.importers.entry import Entry
from contour_rl.data.importers.instances import Instances, compact_polygons, release_of
from contour_rl.data.importers.job import Job
from contour_rl.data.sample import clean_expression

GREFS = "grefs(unc).json"
REFS = (GREFS, "refs(umd).p", "refs(unc).p")
"""The `google` files beside these share photos between their splits, and are read only if they are named."""
PHOTO_FOLDERS = ("images/mscoco/images", "images", "../coco/images", "../coco", "coco/images", "coco")
"""From the folder that holds the sets. Each has the photos in a folder such as `train2014`."""
NO_TARGET = -1


def find_refs(folder: Path) -> list[Path]:
    """The refs file of each set, where `folder` is one set or the root of several."""
    sets = [folder, *sorted(path for path in folder.iterdir() if path.is_dir())]
    found = ([one / name for name in REFS if (one / name).is_file()] for one in sets)
    return [files[0] for files in found if files]


def read_refer(job: Job, path: Path) -> Iterator[Entry]:
    folder, general = path.absolute().parent, path.suffix == ".json"
    name = "grefcoco" if general else folder.name if folder.name != ".." else folder.resolve().name
    if name == "refclef":
        job.skip("sets whose photos are not COCO's", str(path))
        return
    refs = read_json(path) if general else _unpickle(path)
    if not isinstance(refs, list) or not all(isinstance(ref, dict) and "image_id" in ref for ref in refs):
        raise UserError(f"{path} must hold a list of refs, each with an image_id")
    file = path.with_name("instances.json")
    instances = Instances(job, file, read_json(file, compact_polygons))
    release = release_of(next(iter(instances.images.values()), {})) or "train2014"
    usual = [folder.parent / place / release for place in PHOTO_FOLDERS]
    instances.find_photos((ref["image_id"] for ref in refs), [*filter(Path.is_dir, usual)] or usual[:1], release)

    for index, ref in enumerate(refs):
        with job.record(place := f"{path}, record {index}"):
            photo = instances.photo(ref["image_id"])  # The ref's own file_name names no file.
            ids = ref["ann_id"] if isinstance(ref["ann_id"], list) else [ref["ann_id"]]
            annotations = [instances.annotation(key) for key in dict.fromkeys(ids) if key != NO_TARGET]
            if any(annotation.get("image_id", ref["image_id"]) != ref["image_id"] for annotation in annotations):
                raise UserError("it refers to an annotation of another image")
            objects = [annotation for annotation in annotations if not (general and annotation.get("iscrowd"))]
            found, split = instances.targets(objects, photo), f"{name}/{ref['split']}"
            if not ref["sentences"]:
                job.skip("refs with no sentence", place)
            for sentence in ref["sentences"]:
                text, lost = clean_expression(sentence["sent"] or sentence["raw"]), len(annotations) - len(found)
                yield Entry(f"{name}/{sentence['sent_id']}", photo, text, split, found, crowds=lost)


class _PlainUnpickler(pickle.Unpickler):
    """Lists, dicts, strings and numbers need no global, and a global is how a pickle runs code."""

    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError(f"it asks for {module}.{name}, and only plain data is read")


def _unpickle(path: Path) -> Any:
    try:
        with path.open("rb") as file:
            return _PlainUnpickler(file, encoding="utf-8").load()
    except Exception as error:  # A damaged pickle can raise nearly anything.
        raise UserError(f"{path} can't be read: {' '.join(str(error).split())}") from None
