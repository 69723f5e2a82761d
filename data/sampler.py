"""Which samples each step trains on: a function of the seed and the step alone."""

import numpy as np

from contour_rl.data.seeds import stream
from contour_rl.data.store import Dataset


class Sampler:
    """An endless stream of epochs, read `per_step` samples at a time.

    An epoch holds every sample once, in bundles of up to `expressions_per_image` from one photo. No-target
    samples, if there are any, are repeated until they make `no_target_share` of it.
    """

    def __init__(
        self,
        dataset: Dataset,
        samples: np.ndarray,
        *,
        per_step: int,
        expressions_per_image: int,
        seed: int,
        no_target_share: float = 0.0,
    ) -> None:
        self._photo_of = dataset.photo_of
        self._samples = samples
        self._per_step = per_step
        self._bundle = expressions_per_image
        self._seed = seed
        self._no_target = samples[dataset.target_counts[samples] == 0]
        wanted = round((len(samples) - len(self._no_target)) * no_target_share / (1 - no_target_share))
        self._repeats = max(0, wanted - len(self._no_target)) if len(self._no_target) else 0
        self._current = (0, self._shuffle(0))

    def batch(self, step: int) -> list[int]:
        """The sample in each slot of a step. Steps count from 1."""
        length = len(self._samples) + self._repeats
        places = (divmod(place, length) for place in range((step - 1) * self._per_step, step * self._per_step))
        return [int(self._order(epoch)[offset]) for epoch, offset in places]

    def _order(self, epoch: int) -> np.ndarray:
        if self._current[0] != epoch:
            self._current = (epoch, self._shuffle(epoch))
        return self._current[1]

    def _shuffle(self, epoch: int) -> np.ndarray:
        rng = stream("epoch", self._seed, epoch)
        repeats = np.resize(rng.permutation(self._no_target), self._repeats)
        samples = rng.permutation(np.concatenate([self._samples, repeats]))
        samples = samples[np.argsort(self._photo_of[samples], kind="stable")]
        photos = self._photo_of[samples]
        rank_in_photo = np.arange(len(samples)) - np.searchsorted(photos, photos)
        bundles = np.cumsum(rank_in_photo % self._bundle == 0) - 1
        return samples[np.argsort(rng.permutation(bundles[-1] + 1)[bundles], kind="stable")]
