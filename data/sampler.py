"""Which samples each step trains on: a function of the seed and the step alone."""

from collections.abc import Mapping

import numpy as np

from contour_rl.data.errors import UserError
from contour_rl.data.seeds import stream
from contour_rl.data.store import Dataset, is_training, set_of


class Sampler:
    """An endless stream of epochs, read `per_step` samples at a time.

    An epoch holds every sample as often as its set's weight in `mix`, by default once, in bundles of up to
    `expressions_per_image` from one photo. No-target samples, if there are any, are repeated until they make
    `no_target_share` of it.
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
        mix: Mapping[str, float] | None = None,
    ) -> None:
        self._dataset = dataset
        self._per_step = per_step
        self._bundle = expressions_per_image
        self._seed = seed
        self._strata = _strata(dataset, samples, mix or {})
        self.counts = {name: sum(count for own, _, count in self._strata if own == name) for name, *_ in self._strata}
        """Of each set's samples in an epoch, before no-target ones are repeated."""
        if not (total := sum(self.counts.values())):
            raise UserError("mix leaves nothing to train on")
        no_target = sum(count for _, own, count in self._strata if not dataset.target_counts[own[0]])
        wanted = round((total - no_target) * no_target_share / (1 - no_target_share))
        self._repeats = max(0, wanted - no_target) if no_target else 0
        self._current = (0, self._shuffle(0))

    def batch(self, step: int) -> list[int]:
        """The sample in each slot of a step. Steps count from 1."""
        length = len(self._current[1])
        places = (divmod(place, length) for place in range((step - 1) * self._per_step, step * self._per_step))
        return [int(self._order(epoch)[offset]) for epoch, offset in places]

    def _order(self, epoch: int) -> np.ndarray:
        if self._current[0] != epoch:
            self._current = (epoch, self._shuffle(epoch))
        return self._current[1]

    def _shuffle(self, epoch: int) -> np.ndarray:
        rng = stream("mix", self._seed, epoch)
        samples = np.sort(np.concatenate([np.resize(rng.permutation(own), count) for _, own, count in self._strata]))
        copies = _rank_among_equals(samples).astype(np.int32)  # Copies of a sample go into different bundles.
        rng = stream("epoch", self._seed, epoch)
        repeats = np.resize(rng.permutation(np.flatnonzero(self._dataset.target_counts[samples] == 0)), self._repeats)
        order = rng.permutation(np.concatenate([np.arange(len(samples)), repeats]))
        keys = self._dataset.photo_of[samples] + copies * np.int64(len(self._dataset))
        order = order[np.argsort(keys[order], kind="stable")]
        bundles = np.cumsum(_rank_among_equals(keys[order]) % self._bundle == 0) - 1
        return samples[order[np.argsort(rng.permutation(bundles[-1] + 1)[bundles], kind="stable")]]


def _rank_among_equals(ascending: np.ndarray) -> np.ndarray:
    return np.arange(len(ascending)) - np.searchsorted(ascending, ascending)


def _strata(dataset: Dataset, samples: np.ndarray, mix: Mapping[str, float]) -> list[tuple[str, np.ndarray, int]]:
    """Each set's samples with a target and those without, and how many of them an epoch takes."""
    sets = set(map(set_of, filter(is_training, dataset.splits)))
    if unknown := sorted(mix.keys() - sets):
        raise UserError(
            f"mix.{unknown[0]}: {dataset.folder} has no such training set; it has {', '.join(sorted(sets))}"
        )
    splits, targeted = dataset.split_of[samples], dataset.target_counts[samples] > 0
    strata = (
        (set_of(dataset.splits[code]), samples[(splits == code) & (targeted == kind)].astype(np.int32))
        for code in np.unique(splits)
        for kind in (True, False)
    )
    return [(name, own, round(mix.get(name, 1) * len(own))) for name, own in strata if len(own)]
