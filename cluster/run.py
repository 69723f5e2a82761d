"""What every stage does around its steps: data, logs, held-out measurements, checkpoints and stopping."""

import time
from collections.abc import Iterator
from contextlib import ExitStack, closing
from typing import Self

from contour_rl.cluster.config import SftRun, TrainRun
from contour_rl.cluster.folder import RunFolder, Summary
from contour_rl.cluster.interrupt import Stopped, deferred_signals
from contour_rl.cluster.teams import Learners
from contour_rl.data.generate import write_scenes
from contour_rl.data.holdout import partition
from contour_rl.data.sample import Sample
from contour_rl.data.sampler import Sampler
from contour_rl.data.store import Dataset
from contour_rl.data.tally import Tally
from contour_rl.evaluation.batches import batches
from contour_rl.evaluation.metrics import Metrics
from contour_rl.monitor.log import MetricsLog
from contour_rl.monitor.pictures import evolution_sheet, pick_examples
from contour_rl.monitor.terminal import StepDisplay, say
from contour_rl.policy.names import locate


class Run(ExitStack):
    def __init__(self, config: SftRun | TrainRun) -> None:
        super().__init__()
        self.config = config
        self.summary: Summary = {"before": None, "after": None, "best": None}
        self._latest: Metrics | None = None
        if config.data is not None:  # Bad data is refused before a folder is made.
            self._open(Dataset(config.data), config.eval_split)
        locate(config.model)  # Any download is made once, before the workers want it.
        self.folder = self.enter_context(closing(RunFolder(config)))
        self.step = max(self.folder.saved_steps(), default=0)

    def __enter__(self) -> Self:
        if self.config.data is None:
            if not (scenes := self.folder.path / "data").exists():
                say(f"Generating scenes in {scenes}")
                write_scenes(scenes)
            self._open(Dataset(scenes), self.config.eval_split or "val")
        self._log = self.enter_context(closing(MetricsLog(self.folder.path, self.step)))
        return self

    def sample(self, step: int) -> list[Sample]:
        return self._dataset.load(self._sampler.batch(step))

    def resume(self, learners: Learners) -> None:
        if self.step:
            say(f"Resuming {self.folder.path} from step {self.step}.")
            learners.restore(self.folder.checkpoint(self.step), self.step)
            self.summary = self.folder.read_summary() | {"after": None}

    def steps(self, learners: Learners) -> Iterator[int]:
        """The steps that remain. Between two of them the run measures, saves or stops, as is due."""
        config = self.config
        if not self.step:
            self.summary["before"] = self._measure(learners)
            self.folder.write_summary(self.summary)
        with deferred_signals() as stopping, closing(StepDisplay(self.step, config.steps)) as display:
            while self.step < config.steps:
                self.step += 1
                self._started = time.perf_counter()
                yield self.step
                last = self.step == config.steps
                if last or (config.eval_every and self.step % config.eval_every == 0):
                    self._measure_and_keep_best(learners)
                self._log.write(self.step, self._row)
                display.show(self.step, self._row)
                stop = stopping.is_set()
                if last or stop or self.step % config.checkpoint_every == 0:
                    learners.save(self.folder.checkpoint(self.step))
                    self.folder.prune()
                if stop:
                    raise Stopped(f"Saved {self.folder.path} at step {self.step}. The same command resumes it.")

    def record(self, tally: Tally, **work: int) -> None:
        """Note the step's figures, and how much of each kind of `work` it did."""
        seconds = time.perf_counter() - self._started
        rates = {f"throughput/{kind}_per_s": count / seconds for kind, count in work.items()}
        self._row = {**tally.means(), **rates, "time/step_s": seconds}

    def finish(self, learners: Learners) -> Summary:
        learners.export(self.folder.path / "final")
        self.summary["after"] = self._latest if self._latest is not None else self._measure(learners)
        self.summary["steps"] = self.step
        self.folder.write_summary(self.summary)
        if examples := pick_examples(self._dataset, self._held_out):
            evolution_sheet(examples, learners.predict(examples)).save(self.folder.path / "contours.png")
        return self.summary

    def _open(self, dataset: Dataset, eval_split: str | None) -> None:
        config = self.config
        need_masks = isinstance(config, TrainRun) or config.stage == 2
        parts = partition(dataset, eval_split, config.eval_expressions, need_masks=need_masks)
        self._dataset, self._held_out = dataset, parts.held_out
        self._sampler = Sampler(
            dataset,
            parts.train,
            per_step=config.groups_per_step if isinstance(config, TrainRun) else config.expressions_per_step,
            expressions_per_image=config.expressions_per_image,
            seed=config.seed,
            no_target_share=config.no_target_share if isinstance(config, TrainRun) else 0,
            mix=config.mix,
        )
        say(f"Training on {len(parts.train):,} expressions, with {len(parts.held_out):,} held out.")
        if len(counts := self._sampler.counts) > 1:
            say(f"The mix: {', '.join(f'{name} {n / sum(counts.values()):.0%}' for name, n in counts.items())}.")
        for reason, count in parts.dropped.items():
            say(f"Left out {count:,} training expressions {reason}.")

    def _measure(self, learners: Learners) -> Metrics:
        return learners.evaluate(batches(self._dataset, self._held_out))

    def _measure_and_keep_best(self, learners: Learners) -> None:
        self._latest = metrics = self._measure(learners)
        self._row |= {f"held_out/{name}": value for name, value in metrics.items() if value is not None}
        best, giou = self.summary["best"], metrics["giou"]
        if best is None or giou is None or giou > best["giou"]:
            learners.export(self.folder.path / "best")
            self.summary["best"] = {"step": self.step, **metrics}
            self.folder.write_summary(self.summary)
