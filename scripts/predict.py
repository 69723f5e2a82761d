"""The command predict."""

import json
import warnings
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from PIL import Image

from contour_rl.data.errors import UserError
from contour_rl.data.images import open_picture, photos_in, read_photo
from contour_rl.data.sample import clean_expression
from contour_rl.data.segmentation import AT_LIMIT, Segmentation
from contour_rl.monitor.overlays import instance_map, overlay
from contour_rl.monitor.pictures import evidence_strip, steps_strip
from contour_rl.monitor.terminal import print_line, say, track
from contour_rl.policy.manifest import require_head
from contour_rl.scripts.outputs import file_name, new_folder, shown


def predict(checkpoint: str, image: Path, expressions: Sequence[str], out: Path | None, as_json: bool) -> None:
    expressions = list(dict.fromkeys(map(clean_expression, expressions)))
    paths = photos_in(image) if image.is_dir() else [image]
    if not image.is_dir():
        with open_picture(image):  # A wrong name is refused before the model is loaded.
            pass
    require_head(checkpoint)
    from contour_rl.policy import Segmenter

    segmenter = Segmenter.from_pretrained(checkpoint)
    out = out or (None if as_json else new_folder("predict"))
    warnings.filterwarnings("ignore", f".*{AT_LIMIT}")  # It is said below, with the photo's name.
    stems, records, failures = Counter(path.stem for path in paths), [], []
    for path in track(paths, "Predicting", len(paths)):
        try:
            photo = read_photo(path)
        except UserError as error:
            failures.append(str(error))
            continue
        for found in segmenter.predict(photo, expressions):
            record = {"image": str(path), **found.to_json()}
            if found.at_limit:
                say(f"{path}: {found.expression!r}: {AT_LIMIT}.")
            if out:
                name = path.stem if stems[path.stem] == 1 else path.name
                _write(out / file_name(found.expression), name, photo, found, record)
            if as_json:
                records.append(record)
            else:
                print_line(f"{path}: {found.expression}: {_count(found)}{_evidence(found)}")
    if len(failures) < len(paths):
        if as_json:
            print(json.dumps({"predictions": records}))
        if out:
            say(f"Wrote the results to {shown(out)}")
    if failures:
        raise UserError("\n".join(failures))


def _count(found: Segmentation) -> str:
    return {0: "no target", 1: "1 object"}.get(len(found), f"{len(found)} objects")


def _evidence(found: Segmentation) -> str:
    if found.evidence is None:
        return ""
    words = ", ".join(f"{part} {text!r}" for part, text in found.evidence.parse.items() if text)
    return ("" if found.confidence is None else f", confidence {found.confidence:.2f}") + f" ({words})"


def _write(folder: Path, name: str, photo: Image.Image, found: Segmentation, record: dict[str, object]) -> None:
    """A folder for each kind of file, so that a video's frames stay in sequence."""

    def path(kind: str, suffix: str) -> Path:
        (folder / kind).mkdir(parents=True, exist_ok=True)
        return folder / kind / f"{name}{suffix}"

    path("json", ".json").write_text(json.dumps(record) + "\n", encoding="utf-8")
    numbers = instance_map(found)
    numbers.save(path("masks", ".png"), compress_level=1)
    overlay(photo, found, numbers).save(path("overlays", ".jpg"), quality=90)
    if found.evidence:
        evidence_strip(photo, found, found.evidence).save(path("maps", ".jpg"), quality=90)
    else:
        steps_strip(photo, found).save(path("steps", ".jpg"), quality=90)
