"""What every stage does around its steps: logs, held-out measurements, checkpoints, failures and stopping."""

import math
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing

import pyarrow as pa

from contour_rl.cluster.config import SftRun, TrainRun
from contour_rl.cluster.feed import Feed
from contour_rl.cluster.folder import SCENES, RunFolder, Summary
from contour_rl.cluster.hosts import Lost, room_for_workers
from contour_rl.cluster.interrupt import Stopped, deferred_signals
from contour_rl.cluster.journal import Journal
from contour_rl.cluster.learners import Learners
from contour_rl.cluster.meter import Meter
from contour_rl.cluster.plan import Plan
from contour_rl.cluster.starting_model import StartingModel
from contour_rl.data.errors import UserError
from contour_rl.data.folders import remove, staged
from contour_rl.data.generate import write_scenes
from contour_rl.data.s3 import S3Path
from contour_rl.data.sample import Sample
from contour_rl.data.store import FORMAT as DATASET
from contour_rl.data.store import Dataset
from contour_rl.data.tally import Tally
from contour_rl.evaluation.batches import batches
from contour_rl.evaluation.metrics import Metrics
from contour_rl.monitor.pictures import evolution_sheet, pick_examples
from contour_rl.monitor.terminal import say
from contour_rl.policy import manifest

MAX_SKIPPED_IN_A_ROW = 5


class Run(ExitStack):
    def __init__(
        self, config: SftRun | TrainRun, sources: Mapping[str, str], vet: Callable[[bool], None] | None = None
    ) -> None:
        """`sources` are fingerprints of what must not change on a resume, besides the model and the data."""
        super().__init__()
        self.config, self.step, self.meter, self._halted = config, 0, Meter(), ""
        self.summary: Summary = {}
        self._failures, self._stopping = 0, threading.Event()
        self._latest: Metrics | None = None
        with ExitStack() as stack:
            # Bad data or a bad model is refused before a folder is made.
            manifest.read_config(config.model)
            feed = Feed(config, Dataset(config.data), config.eval_split) if config.data else None
            self.model = StartingModel(config.model)
            data = feed.dataset.digest if feed else "scenes"
            sources = {**sources, "model": self.model.fingerprint(), "data": data}
            self.folder = stack.enter_context(closing(RunFolder(config, sources, vet)))
            self.feed = stack.enter_context(closing(feed or Feed(config, self._scenes(), config.eval_split or "val")))
            self.push(stack.pop_all())

    def resume(self, learners: Learners) -> None:
        """Take up the last checkpoint, or start afresh."""
        learners.await_start()
        saved = self.folder.checkpoints.latest()
        self.step, self._latest = saved.step if saved else 0, None
        self.summary = {"before": None, "after": None, "best": None, "skipped_steps": 0, "failed_groups": 0}
        if saved:
            self.summary = saved.summary
            say(f"Resuming {self.config.out} from step {self.step}.")
            learners.restore(saved.folder, self.step)
            self._export_if_best(learners)

    def steps(self, learners: Learners, plan: Plan) -> Iterator[int]:
        """The steps that remain. Between two of them the run measures, saves or stops, as is due."""
        config, meter, self._skipped_in_a_row = self.config, self.meter, 0
        if not self.step:
            self.summary["before"] = self._measure(learners)
            self.folder.write_summary(self.summary)
        self.folder.write_room(room_for_workers(config, plan, *learners.hosts.capacity()))
        journal = Journal(config, self.folder, self.feed.dataset, self.step, learners.hosts.announce)
        with journal, deferred_signals() as self._stopping:
            if not self.step:
                journal.begin(_held_out(self.summary["before"]))
            meter.restart()
            while self.step < config.steps:
                self.step += 1
                yield self.step
                last = self.step == config.steps
                best = (last or (config.eval_every and self.step % config.eval_every == 0)) and self._is_best(learners)
                figures = self._figures | meter.read()
                with meter.timing("monitor"):
                    journal.write(self.step, figures, self._rollouts)
                stop = self._stopping.is_set()
                if last or stop or best or self._halted or self.step % config.checkpoint_every == 0:
                    with meter.timing("checkpoint"):
                        journal.flush()
                        self._save(learners)
                if self._halted:
                    raise UserError(f"stopped and saved at step {self.step}, as {self._halted}")
                if stop and not last:
                    raise Stopped(f"Saved {config.out} at step {self.step}. The same command resumes it.")

    def sample(self, step: int) -> list[Sample]:
        with self.meter.timing("data"):
            return self.feed.sample(step)

    def record(self, tally: Tally, rollouts: pa.Table | None = None) -> None:
        """Note the step's figures."""
        self._figures = {name: value for name, value in tally.means().items() if math.isfinite(value)}
        self._rollouts = rollouts
        self._skipped_in_a_row = self._skipped_in_a_row + 1 if self._figures["learner/skipped"] else 0
        if self._skipped_in_a_row >= MAX_SKIPPED_IN_A_ROW:
            raise UserError(
                f"the gradient was not finite in {MAX_SKIPPED_IN_A_ROW} steps in a row, up to step {self.step}: "
                "lower learner.vlim_rate or learner.head_rate, or try precision=fp32"
            )
        if self._skipped_in_a_row:
            self.summary["skipped_steps"] += 1
            say(f"Skipped step {self.step}: its gradient is not finite.")

    def halt(self, reason: str) -> None:
        """Save after this step, and end with an error."""
        self._halted = reason

    def note_failure(self, cause: Lost) -> None:
        """Say what happened, unless the run should not go on."""
        self._failures += 1
        if self._stopping.is_set():
            raise Stopped(f"Stopped without saving, as {cause}\nThe same command resumes from the last checkpoint.")
        if self._failures > (retries := self.config.cluster.retries):
            raise UserError(f"giving up after cluster.retries={retries} recoveries with no new checkpoint: {cause}")
        say(f"At step {self.step}, {cause}")

    def finish(self, learners: Learners) -> None:
        self._export(learners, "final")
        self.summary["after"] = self._latest or self._measure(learners)
        self.summary["steps"] = self.step
        if examples := pick_examples(self.feed.dataset, self.feed.held_out):
            evolution_sheet(examples, learners.predict(self.feed.prepared(examples))).save(
                self.folder.path / "contours.png"
            )
            self.folder.share("contours.png")
        self.folder.write_summary(self.summary)

    def _scenes(self) -> Dataset:
        if not ((scenes := self.config.out / SCENES) / DATASET.manifest).is_file():
            say(f"Generating scenes in {scenes}")
            if isinstance(scenes, S3Path):  # A killed run may have uploaded a part.
                remove(scenes)
            write_scenes(scenes)
        return Dataset(scenes)

    def _measure(self, learners: Learners) -> Metrics:
        return learners.evaluate(map(self.feed.prepared, batches(self.feed.dataset, self.feed.held_out)))

    def _is_best(self, learners: Learners) -> bool:
        with self.meter.timing("eval"):
            self._latest = metrics = self._measure(learners)
        self._figures |= _held_out(metrics)
        best, giou = self.summary["best"], metrics["giou"]
        if better := best is None or giou is None or giou > best["giou"]:
            self.summary["best"] = {"step": self.step, **metrics}
        return better

    def _save(self, learners: Learners) -> None:
        with self.folder.checkpoints.saving(self.step, self.summary) as draft:
            learners.save(draft)
            self.folder.confirm_lock()
        self._failures = 0
        self._export_if_best(learners)

    def _export_if_best(self, learners: Learners) -> None:
        """It follows the checkpoint, so a resume makes up for one that was cut short."""
        if self.summary["best"] and self.summary["best"]["step"] == self.step:
            self._export(learners, "best")
        self.folder.write_summary(self.summary)

    def _export(self, learners: Learners, name: str) -> None:
        with staged(self.config.out / name, manifest.FORMAT.manifest) as draft:
            learners.export(draft)
            self.folder.confirm_lock()


def _held_out(metrics: Metrics) -> dict[str, float]:
    return {f"held_out/{name}": value for name, value in metrics.items() if value is not None}


class TimedRun(Run):
    """Steps and their logs alone: nothing is measured or saved."""

    def finish(self, learners: Learners) -> None:
        pass

    def _measure(self, learners: Learners) -> Metrics:
        return {"giou": None}

    def _save(self, learners: Learners) -> None:
        pass
