"""A run's data: the samples of each step, and those held out."""

from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np

from contour_rl.cluster.config import SftRun, TrainRun
from contour_rl.data.holdout import partition
from contour_rl.data.sample import Sample, with_parses
from contour_rl.data.sampler import Sampler
from contour_rl.data.store import Dataset, set_of
from contour_rl.monitor.terminal import say


class Feed:
    def __init__(self, config: SftRun | TrainRun, dataset: Dataset, eval_split: str | None) -> None:
        need_masks = isinstance(config, TrainRun) or config.stage == 2
        parts = partition(dataset, eval_split, config.eval_expressions, need_masks=need_masks)
        # A set of weight 0 is taken out afterwards, so that stages with other mixes hold out the same photos.
        wanted = np.array([split == eval_split or config.mix.get(set_of(split), 1) > 0 for split in dataset.splits])
        train, self.held_out = (numbers[wanted[dataset.split_of[numbers]]] for numbers in (parts.train, parts.held_out))
        self.dataset, self._parsing = dataset, config.head == "ssvg"
        self._sampler = Sampler(
            dataset,
            train,
            per_step=config.groups_per_step if isinstance(config, TrainRun) else config.expressions_per_step,
            expressions_per_image=config.expressions_per_image,
            seed=config.seed,
            no_target_share=config.no_target_share if isinstance(config, TrainRun) else 0,
            mix=config.mix,
        )
        self._reader = ThreadPoolExecutor(1)
        self._read_ahead: dict[int, Future[list[Sample]]] = {}
        say(f"Training on {len(train):,} expressions, with {len(self.held_out):,} held out.")
        if len(counts := self._sampler.counts) > 1:
            say(f"The mix: {', '.join(f'{name} {n / sum(counts.values()):.0%}' for name, n in counts.items())}.")
        for reason, count in parts.dropped.items():
            say(f"Left out {count:,} training expressions {reason}.")

    def sample(self, step: int) -> list[Sample]:
        """The next step's samples are read, and parsed if need be, while this one runs."""
        self._read_ahead = {n: self._read_ahead.get(n) or self._reader.submit(self._read, n) for n in (step, step + 1)}
        return self._read_ahead[step].result()

    def prepared(self, samples: list[Sample]) -> list[Sample]:
        """Only the driver parses, so no worker loads spaCy."""
        return with_parses(samples) if self._parsing else samples

    def close(self) -> None:
        self._reader.shutdown(cancel_futures=True)

    def _read(self, step: int) -> list[Sample]:
        return self.prepared(self.dataset.load(self._sampler.batch(step)))
