"""Predictions that ignore the photo and the phrase: always the mean training box, filled. Give them to `score`.

python benchmarks/mean_box.py datasets/refer > mean.jsonl
"""

import sys
from itertools import chain
from pathlib import Path

import numpy as np

from contour_rl.data import masks
from contour_rl.data.holdout import partition
from contour_rl.data.records import Prediction
from contour_rl.data.store import Dataset, is_training
from contour_rl.evaluation.batches import batches
from contour_rl.evaluation.predictions import to_line


def main() -> None:
    data = Dataset(Path(sys.argv[1]))
    training = chain.from_iterable(batches(data, partition(data, None, 1, need_masks=False).train))
    box = np.concatenate([sample.boxes for sample in training]).mean(axis=0)
    corners = box[[0, 1, 2, 1, 2, 3, 0, 3]].reshape(4, 2)
    for split in (name for name in data.splits if not is_training(name)):
        for sample in chain.from_iterable(batches(data, data.split(split))):
            mask = masks.from_ring(corners, sample.photo.height, sample.photo.width)
            print(to_line(sample, Prediction(box[None], [mask], [])), end="")


if __name__ == "__main__":
    main()
