"""A data set of generated scenes."""

import io

from contour_rl.data import masks
from contour_rl.data.phrases import describe
from contour_rl.data.s3 import Place
from contour_rl.data.sample import Photo, Sample, Target
from contour_rl.data.scenes import SIDE, draw_scene
from contour_rl.data.seeds import stream
from contour_rl.data.store import write_dataset

TRAIN_SCENES, VAL_SCENES = 6000, 400
EXPRESSIONS_PER_SCENE = {"train": 8, "val": 4}


def write_scenes(folder: Place, train: int = TRAIN_SCENES, val: int = VAL_SCENES, seed: int = 0) -> None:
    """The defaults give the demo's data. A scene depends on the seed, its split and its number alone."""
    scenes = ((split, number) for split, count in (("train", train), ("val", val)) for number in range(count))
    write_dataset(folder, (scene_samples(split, number, seed) for split, number in scenes))


def scene_samples(split: str, number: int, seed: int) -> list[Sample]:
    rng = stream(f"{split} scene", seed, number)
    image, things = draw_scene(rng)
    image.save(file := io.BytesIO(), "JPEG", quality=90, subsampling=0)
    photo = Photo(f"scene-{seed}-{split}-{number}", file.getvalue(), SIDE, SIDE)
    encoded = {id(thing): masks.encode(thing.visible) for thing in things}
    targets = {key: Target(masks.bounds(mask), mask) for key, mask in encoded.items()}
    return [
        Sample(f"{photo.id}-{index}", photo, text, split, tuple(targets[id(thing)] for thing in found))
        for index, (text, found) in enumerate(describe(rng, things, EXPRESSIONS_PER_SCENE[split]))
    ]
