"""What a run may train on, and what it is measured on."""

import zlib
from dataclasses import dataclass

import numpy as np

from contour_rl.data.answers import MAX_BOXES
from contour_rl.data.errors import UserError
from contour_rl.data.store import Dataset

HELD_OUT_SHARE = 0.1


@dataclass(frozen=True)
class Partition:
    train: np.ndarray
    held_out: np.ndarray
    dropped: dict[str, int]
    """Training expressions that were left out, by reason."""


def partition(dataset: Dataset, eval_split: str | None, cap: int, *, need_masks: bool) -> Partition:
    """Train on the splits called `train` or `<set>/train`, and measure on at most `cap` expressions.

    Without an `eval_split`, up to a tenth of the training photos are set aside. They are chosen by their ids and
    not by the run's seed, so that one stage does not train on what the next holds out.
    """
    training = [name != eval_split and name.rpartition("/")[2] == "train" for name in dataset.splits]
    usable = np.array(training, dtype=bool)[dataset.split_of]
    reasons = {
        "whose photo is in an evaluation split": np.isin(dataset.photo_of, dataset.photo_of[~usable]),
        f"with more than {MAX_BOXES} targets": dataset.target_counts > MAX_BOXES,
        "with a box but no mask": ~dataset.masked & need_masks,
    }
    dropped = {}
    for reason, applies in reasons.items():
        if count := int((usable & applies).sum()):
            dropped[reason] = count
        usable &= ~applies

    pool = np.flatnonzero(usable) if eval_split is None else dataset.split(eval_split)
    pool = pool[dataset.masked[pool]]
    photos = sorted(set(dataset.photo_of[pool].tolist()), key=lambda p: zlib.crc32(dataset.photo_ids[p].encode()))
    if eval_split is None:
        photos = photos[: int(HELD_OUT_SHARE * len(photos))]
    photos = photos[: np.searchsorted(np.bincount(dataset.photo_of[pool])[photos].cumsum(), cap) + 1]
    held_out = pool[np.isin(dataset.photo_of[pool], photos)][:cap]

    train = np.flatnonzero(usable & ~np.isin(dataset.photo_of, photos))
    if not len(train):
        why = ", ".join(f"{count} {reason}" for reason, count in dropped.items())
        why = f"left out were {why}" if why else f"its splits are {', '.join(sorted(dataset.splits))}"
        raise UserError(f"{dataset.folder} has nothing to train on in a split called train: {why}")
    return Partition(train, held_out, dropped)
