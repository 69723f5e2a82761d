"""Time and peak memory of `data import`, and of training on the result, at the size of the real sets.

    python benchmarks/data_scale.py refer 500000 --train

The annotations are generated in the real files' proportions. The photos are 640x480 JPEGs of about 150 kB, which
all differ.
"""

import argparse
import json
import os
import pickle
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from contour_rl.data.workload import noisy_jpeg

EXPRESSIONS_PER_PHOTO = {"refer": 20, "jsonl": 20, "coco": 4.6}
OBJECTS_PER_PHOTO = {"refer": 10, "jsonl": 10, "coco": 8}
VERTICES = 30
SETS = ("refcoco", "refcoco+", "refcocog", "grefcoco")
rng = np.random.default_rng(0)


def write_photos(folder: Path, count: int, blank: bool) -> None:
    folder.mkdir(parents=True)
    encoded = noisy_jpeg(rng, levels=1 if blank else 256)
    for number in range(count):
        (folder / f"{number:012}.jpg").write_bytes(encoded + number.to_bytes(4))


def polygon() -> list[float]:
    turns = np.exp(2j * np.pi * np.arange(VERTICES) / VERTICES) * rng.uniform(20, 150) * rng.uniform(0.7, 1, VERTICES)
    return (turns + complex(rng.uniform(150, 490), rng.uniform(150, 330))).view(float).round(2).tolist()


def write_instances(path: Path, photos: int, objects: int) -> None:
    def annotations() -> Iterator[dict[str, Any]]:
        for number in range(photos * objects):
            photo = number // objects
            category = (photo + int(rng.integers(4))) % 80
            fields = {"id": number, "image_id": photo, "category_id": category, "iscrowd": 0, "area": 999.5}
            yield fields | {"bbox": [10.5, 20.5, 30.5, 40.5], "segmentation": [polygon()]}

    url = "http://images.cocodataset.org/train2014/"
    images = [
        {"id": n, "file_name": f"{n:012}.jpg", "width": 640, "height": 480, "coco_url": url} for n in range(photos)
    ]
    head = json.dumps({"images": images, "categories": [{"id": n, "name": f"kind {n}"} for n in range(80)]})
    path.parent.mkdir(exist_ok=True)
    path.write_text(f'{head[:-1]}, "annotations": [{",".join(map(json.dumps, annotations()))}]}}')


def write_refer(root: Path, expressions: int, photos: int) -> Path:
    objects = OBJECTS_PER_PHOTO["refer"]
    write_instances(root / "instances.json", photos, objects)
    for name in SETS:
        (root / name).mkdir()
        (root / name / "instances.json").hardlink_to(root / "instances.json")
        refs = []
        for number, first in enumerate(range(0, expressions // len(SETS), 2)):
            photo, words = number % photos, f"the man on the left number {number}"
            sentences = [{"sent_id": first + n, "sent": words, "raw": words, "tokens": words.split()} for n in (0, 1)]
            split, ann_id = "train" if photo % 10 else "val", photo * objects + int(rng.integers(objects))
            refs.append({"image_id": photo, "ann_id": ann_id, "split": split, "sentences": sentences})
        if name == "grefcoco":
            (root / name / "grefs(unc).json").write_text(json.dumps(refs))
        else:
            (root / name / "refs(unc).p").write_bytes(pickle.dumps(refs, protocol=2))
    return root


def write_jsonl(root: Path, expressions: int, photos: int) -> Path:
    with (root / "mine.jsonl").open("w") as file:
        for number in range(expressions):
            fields = {"image": f"images/train2014/{number % photos:012}.jpg", "expression": f"the cup number {number}"}
            print(json.dumps(fields | {"instances": [{"segmentation": [polygon()]}]}), file=file)
    return root / "mine.jsonl"


def write_coco(root: Path, expressions: int, photos: int) -> Path:
    write_instances(root / "annotations/instances_train2014.json", photos, OBJECTS_PER_PHOTO["coco"])
    return root


WRITERS: dict[str, Callable[[Path, int, int], Path]] = {"refer": write_refer, "jsonl": write_jsonl, "coco": write_coco}


def generate(root: Path, form: str, expressions: int, blank: bool) -> Path:
    photos = round(expressions / EXPRESSIONS_PER_PHOTO[form])
    write_photos(root / "images/train2014", photos, blank)
    return WRITERS[form](root, expressions, photos)


def measure(*arguments: object) -> None:
    started = time.perf_counter()
    process = subprocess.Popen([sys.executable, "-m", "contour_rl.scripts.cli", *map(str, arguments)])
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(1)
    print(
        f"== {arguments[0]}: {time.perf_counter() - started:.0f} s, {usage.ru_maxrss / 1e6 * 1.024:.2f} GB", flush=True
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("form", choices=WRITERS)
    parser.add_argument("expressions", type=int)
    parser.add_argument("--blank", action="store_true", help="photos of 5 kB, to time the annotations alone")
    parser.add_argument("--train", action="store_true", help="also take 20 steps of stage III")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, ProcessPoolExecutor(1) as apart:
        root = Path(scratch, "source")
        # In a process of its own, since a child's peak memory starts from its parent's.
        source = apart.submit(generate, root, options.form, options.expressions, options.blank).result()
        measure("data", "import", source, "--out", data := Path(scratch, "data"))
        if options.train:
            settings = ("steps=20", "eval_expressions=64", "cluster.address=none")
            measure("train", "tiny", f"data={data}", f"out={scratch}/run", *settings)


if __name__ == "__main__":
    main()
