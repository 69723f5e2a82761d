"""The data that timings use: JPEGs of mixed sizes, about as heavy as COCO's, each with a few ragged objects."""

import io
from collections.abc import Iterator, Sequence

import numpy as np
from PIL import Image

from contour_rl.data import masks
from contour_rl.data.sample import Photo, Sample, Target
from contour_rl.data.seeds import stream

WORDS = ("the", "tall", "man", "in", "a", "blue", "shirt", "left", "of", "both", "dogs")
VERTICES = 32
SIZES = ((640, 480), (640, 427), (480, 640), (640, 640), (500, 375), (640, 512), (612, 612), (640, 480))
"""Common in COCO. At the paper's size they average 414 image tokens, as 640x480 has."""


def photos(
    count: int, expressions: int, objects: int = 2, side: int = 640, words: Sequence[int] = (7, 8), split: str = "train"
) -> Iterator[list[Sample]]:
    """Each photo's samples, whose targets are all its `objects`. Sizes are scaled by `side` over 640."""
    for number in range(count):
        rng = stream(f"{split} workload", 0, number)
        width, height = (length * side // 640 for length in SIZES[number % len(SIZES)])
        photo = Photo(f"{split}-{number}", noisy_jpeg(rng, width, height), width, height)
        found = [masks.from_ring(ragged_ring(rng), height, width) for _ in range(objects)]
        targets = tuple(Target(masks.bounds(mask), mask) for mask in found)
        texts = (" ".join(rng.choice(WORDS, rng.choice(words))) for _ in range(expressions))
        yield [Sample(f"{photo.id}-{index}", photo, text, split, targets) for index, text in enumerate(texts)]


def noisy_jpeg(rng: np.random.Generator, width: int = 640, height: int = 480, levels: int = 256) -> bytes:
    """150 kB at the default size. With one level it is blank."""
    texture = Image.fromarray(rng.integers(0, levels, (height // 2, width // 2, 3), np.uint8))
    texture.resize((width, height)).save(file := io.BytesIO(), "JPEG", quality=80)
    return file.getvalue()


def ragged_ring(rng: np.random.Generator) -> np.ndarray:
    """In fractions of the photo."""
    radii = rng.uniform(0.1, 0.3) * rng.uniform(0.8, 1, VERTICES)
    points = radii * np.exp(2j * np.pi * np.arange(VERTICES) / VERTICES) + complex(*rng.uniform(0.3, 0.7, 2))
    return np.stack([points.real, points.imag], axis=1)
