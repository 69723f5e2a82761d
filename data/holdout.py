"""What a run may train on, and what it is measured on."""

from dataclasses import dataclass

import numpy as np

from contour_rl.data.answers import MAX_BOXES
from contour_rl.data.errors import UserError
from contour_rl.data.store import Dataset, is_training

HELD_OUT_SHARE = 0.1


@dataclass(frozen=True)
class Partition:
    train: np.ndarray
    held_out: np.ndarray
    dropped: dict[str, int]
    """Training expressions that were left out, by reason."""


def partition(dataset: Dataset, eval_split: str | None, cap: int, *, need_masks: bool) -> Partition:
    """Train on the splits called `train` or `<set>/train`, and measure on at most `cap` expressions.

    Without an `eval_split`, up to a tenth of the training photos are set aside. They are chosen by a hash and
    not by the run's seed, so that one stage does not train on what the next holds out.
    """
    picture_of = np.unique(dataset.picture_of_photo, return_inverse=True)[1].astype(np.int32)[dataset.photo_of]
    usable = np.array([name != eval_split and is_training(name) for name in dataset.splits])[dataset.split_of]
    leaks = usable & np.isin(picture_of, picture_of[~usable])
    leaking_photos = len(np.unique(picture_of[leaks]))
    reasons = {
        f"on {leaking_photos:,} photos that are also in an evaluation split": leaks,
        f"with more than {MAX_BOXES} targets": dataset.target_counts > MAX_BOXES,
        "whose only targets are crowds": (dataset.target_counts == 0) & (dataset.crowds > 0),
        "with a box but no mask": ~dataset.masked & need_masks,
    }
    dropped = {}
    for reason, applies in reasons.items():
        if count := int((usable & applies).sum()):
            dropped[reason] = count
        usable &= ~applies

    pool = np.flatnonzero(usable) if eval_split is None else dataset.split(eval_split)
    pool = pool[dataset.masked[pool]]
    pictures, counts = np.unique(picture_of[pool], return_counts=True)
    if eval_split is None:
        pictures = pictures[: int(HELD_OUT_SHARE * len(pictures))]
    pictures = pictures[: np.searchsorted(counts.cumsum(), cap) + 1]
    held_out = pool[np.isin(picture_of[pool], pictures)][:cap]

    train = np.flatnonzero(usable & ~np.isin(picture_of, pictures))
    if not len(train):
        why = ", ".join(f"{count} {reason}" for reason, count in dropped.items())
        why = f"left out were {why}" if why else f"its splits are {', '.join(sorted(dataset.splits))}"
        raise UserError(f"{dataset.folder} has nothing to train on in a split called train: {why}")
    return Partition(train, held_out, dropped)
