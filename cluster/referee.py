"""Watching over a run's reward: its failures, its signal, and requests to swap it."""

import time
from collections import deque
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from contour_rl.cluster.config import TrainRun
from contour_rl.cluster.pipeline import Pipeline
from contour_rl.cluster.rewards import Requests
from contour_rl.cluster.run import Run
from contour_rl.data.errors import UserError
from contour_rl.data.records import Failure, Report, Score
from contour_rl.data.tally import Tally
from contour_rl.monitor.rollouts import by_group, to_groups
from contour_rl.monitor.terminal import say
from contour_rl.reward.spec import Reward

FAILURE_WINDOW = 64
"""Groups, or a step's if that is more."""
POLL_SECONDS = 1


class Referee:
    def __init__(self, config: TrainRun, run: Run, pipeline: Pipeline) -> None:
        self._config, self._run, self._pipeline, self._requests = config, run, pipeline, Requests(config.out)
        self._failed: deque[bool] = deque(maxlen=max(FAILURE_WINDOW, config.groups_per_step))
        self._shown: set[str] = set()
        self._idle_steps, self._polled = 0, 0.0
        self._recent: pa.Table | None = None

    def begin(self, probe: Any) -> None:
        """Before the first step, with a few groups. A reward that can't even be set up ends the run here."""
        self._probe = probe
        self.consider_swaps(self._run.step + 1)
        reward = self._pipeline.rewards.at(self._run.step + 1)
        say(f"The reward is {reward}.")
        for result in self._pipeline.trial(probe, reward):
            if isinstance(result, Failure) and result.in_set_up:
                raise UserError(result.text)

    def review(self, reports: Sequence[Report], learned: Tally) -> None:
        """Record a step, and end the run after it if the reward is not doing its job."""
        tally, rollouts = Tally([learned, *(r.tally for r in reports)]), pa.concat_tables(r.rollouts for r in reports)
        self._run.record(tally, rollouts)
        self._recent = rollouts or self._recent
        self._count_failures([failure for report in reports for failure in report.failures])
        means = learned.means()
        self._idle_steps = 0 if means.get("signal/grounding") or means.get("signal/contours") else self._idle_steps + 1
        if self._idle_steps >= self._config.grpo.max_idle_steps:
            self._run.halt(
                f"no group has given a learning signal for {self._idle_steps} steps: the reward scores the rollouts "
                f"of each alike. See why with: contour-rl reward try {self._config.out} SPEC"
            )

    def consider_swaps(self, step: int) -> None:
        """Before `step`. Every reward worker tries a new reward on the newest rollouts."""
        if time.monotonic() - self._polled < POLL_SECONDS:
            return
        self._polled = time.monotonic()
        pending = []
        with self._run.folder.weathering():
            pending = list(self._requests.pending())
        for name, reward in pending:
            if objection := self._objection(reward):
                text = f"Refused the reward {reward}, and training goes on: {objection}"
            else:
                self._pipeline.rewards.add(step, reward)
                self._pipeline.score_again()
                self._failed.clear()
                self._idle_steps, text = 0, f"From step {step} the reward is {reward}."
            say(text)
            self._requests.answer(name, not objection, text)

    def _objection(self, reward: Reward) -> str | None:
        logged = by_group(self._recent) if self._recent else []
        results = self._pipeline.trial(to_groups(logged, self._run.feed.dataset) or self._probe, reward)
        if failure := next((result for result in results if isinstance(result, Failure)), None):
            return failure.text
        scores = [result for result in results if isinstance(result, Score)]
        if (
            logged
            and not np.ptp(np.concatenate([s.rewards for s in scores]))
            and not any(s.gains.any() for s in scores)
        ):
            return "it gives every recent rollout the same score"
        return None

    def _count_failures(self, failures: Sequence[Failure]) -> None:
        for failure in failures:
            if failure.kind not in self._shown:
                self._shown.add(failure.kind)
                say(f"At step {self._run.step} a group was dropped, as {failure.text}\nMore like it are only counted.")
        self._run.summary["failed_groups"] += len(failures)
        self._failed += [index < len(failures) for index in range(self._config.groups_per_step)]
        if failures and sum(self._failed) > self._config.scoring.max_failure_rate * (self._failed.maxlen or 0):
            self._run.halt(
                f"the reward failed on {sum(self._failed)} of the last {len(self._failed)} groups, which is over "
                f"scoring.max_failure_rate. Mend it with: contour-rl reward set {self._config.out} SPEC"
            )
