"""Cutting a split into batches that fit in memory."""

from collections.abc import Iterator, Sequence

import numpy as np

from contour_rl.data.sample import Sample
from contour_rl.data.store import Dataset

EXPRESSIONS_PER_BATCH = 128
PIXELS_PER_BATCH = 6_000_000


def batches(dataset: Dataset, numbers: np.ndarray) -> Iterator[list[Sample]]:
    """Batches that depend on the samples alone, and so not on the number of workers."""
    for start in range(0, len(numbers), EXPRESSIONS_PER_BATCH):
        batch: list[Sample] = []
        for sample in dataset.load(numbers[start : start + EXPRESSIONS_PER_BATCH]):
            if batch and sample.photo is not batch[-1].photo and _pixels([*batch, sample]) > PIXELS_PER_BATCH:
                yield batch
                batch = []
            batch.append(sample)
        yield batch


def _pixels(samples: Sequence[Sample]) -> int:
    return sum({sample.photo.id: sample.photo.width * sample.photo.height for sample in samples}.values())
