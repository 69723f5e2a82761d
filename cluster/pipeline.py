"""Chunks on their way through the rollout and reward workers. A lost worker is replaced, and its chunks redone."""

import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import count
from typing import Any

from contour_rl.cluster import roles
from contour_rl.cluster.config import TrainRun
from contour_rl.cluster.hosts import Call, Hosts, Lost, Worker
from contour_rl.cluster.learners import Learners
from contour_rl.cluster.plan import Plan
from contour_rl.cluster.rewards import RewardHistory
from contour_rl.cluster.run import Run
from contour_rl.cluster.starting_model import StartingModel
from contour_rl.data.records import Chunk, Failure, Report, Score
from contour_rl.monitor.terminal import say
from contour_rl.reward.spec import Reward


@dataclass(eq=False)
class Job:
    chunk: Chunk
    rolling: Call
    scoring: Call | None = None
    done: bool = False

    @property
    def call(self) -> Call:
        return self.scoring or self.rolling


class Pipeline:
    def __init__(
        self,
        hosts: Hosts,
        config: TrainRun,
        plan: Plan,
        run: Run,
        rewards: RewardHistory,
        learners: Learners,
        verifier: StartingModel | None,
    ) -> None:
        """The workers start in the background."""
        self.hosts, self.config, self.plan, self.rewards = hosts, config, plan, rewards
        self._model, self._meter, self._note_failure = run.model, run.meter, run.note_failure
        self._sample = run.sample
        self._syncing: list[Call] = []
        self._exporting: list[Call] = []
        self._learners, self._verifier = learners, verifier
        rolling = [] if plan.ranks_roll_out else list(map(self._hire_rollout_worker, range(len(plan.rollouts))))
        scoring = list(map(self._hire_reward_worker, range(len(plan.rewards))))
        self.rollout_workers = [call.worker for call in rolling] or learners.ranks
        self.reward_workers = [call.worker for call in scoring]
        self._starting = rolling + scoring
        self._jobs: dict[int, list[Job]] = {}
        self._rollout_turns, self._reward_turns = count(), count()

    def await_start(self) -> None:
        self.hosts.wait(self._starting, starting=True)

    def publish(self, version: int) -> None:
        """The ranks send the weights after any update that is under way, and each worker takes them up after the
        chunks that it has been given. The driver does not wait."""
        self._exporting = [] if self.plan.ranks_roll_out else self._learners.weights()
        self._published = version, *(call.outputs[0] for call in self._exporting)
        self._syncing += self._exporting
        self._syncing += [self.hosts.call(worker, "load", *self._published) for worker in self.rollout_workers]

    def roll_out(self, next_step: int) -> None:
        """Queue the chunks of that step, and of those that may run ahead of it, unless they are on their way."""
        size = self.plan.groups_per_chunk
        for step in range(next_step, min(next_step + self.plan.staleness, self.config.steps) + 1):
            if step not in self._jobs:
                samples = self._sample(step)
                chunks = (Chunk(step, slot, samples[slot : slot + size]) for slot in range(0, len(samples), size))
                self._jobs[step] = [Job(chunk, self._roll(chunk)) for chunk in chunks]

    def scored(self, step: int) -> tuple[list[tuple[Any, ...]], list[Report]]:
        """The groups, views and scores of each of the step's chunks, which stay where they were made; and reports."""
        self._work_while(lambda: not all(job.done for job in self._jobs[step]))
        jobs = self._jobs.pop(step)
        reports = self.hosts.results([job.call for job in jobs])
        for job, report in zip(jobs, reports, strict=True):
            groups = len(job.chunk.samples)
            rollouts = groups * self.config.rollout.rollouts_per_group
            self._meter.charge(
                "rollout", job.rolling, rollouts=rollouts, groups=groups, answer_tokens=report.answer_tokens
            )
            self._meter.charge("reward", job.call)
        for call in self.hosts.finished(self._syncing, 0) if self._syncing else ():
            self._syncing.remove(call)
            with suppress(Lost):  # Its worker's next call fails too.
                self.hosts.wait([call])
                self._meter.charge("sync", call)
        return [(*job.rolling.outputs, job.call.outputs[0]) for job in jobs], reports

    def attend(self, others: Sequence[Call]) -> None:
        """Move on the steps that run ahead, until one of the `others` has ended or nothing is left to do."""
        self._work_while(lambda: bool(self._running()), others)

    def trial(self, groups: Any, reward: Reward) -> list[Score | Failure]:
        """What every reward worker makes of the groups."""
        calls = [self.hosts.call(worker, "trial", groups, reward) for worker in self.reward_workers]
        self.hosts.wait(calls, starting=True)
        return [result for own in self.hosts.results(calls) for result in own]

    def score_again(self) -> None:
        """After a swap, for the steps that have run ahead."""
        for job in (job for jobs in self._jobs.values() for job in jobs):
            job.scoring, job.done = None, False

    def _running(self) -> dict[Call, Job]:
        return {job.call: job for jobs in self._jobs.values() for job in jobs if not job.done}

    def _work_while(self, needed: Callable[[], bool], others: Sequence[Call] = ()) -> None:
        heard: dict[Worker, float] = {}
        while needed():
            running = self._running()
            scoring = sum(job.scoring is not None for job in running.values())
            self._meter.peak("queue/rollout", max(0, len(running) - scoring - len(self.rollout_workers)))
            self._meter.peak("queue/reward", max(0, scoring - len(self.reward_workers)))
            for call in self.hosts.finished([*running, *others], 1):
                if call not in running:
                    return
                heard.pop(call.worker, None)
                if (job := running.pop(call)).call is call and not self._advance(job):
                    heard.clear()
            now, limit = time.monotonic(), self.config.cluster.timeout_seconds
            for worker in {call.worker for call, job in running.items() if job.call is call}:
                if now - heard.setdefault(worker, now) > limit:
                    self._replace(worker, Lost(f"{worker.name} has finished nothing for {limit:.0f} s"))
                    heard.clear()

    def _advance(self, job: Job) -> bool:
        """Move on a job whose call has ended. Gives whether it ended well."""
        try:
            self.hosts.wait([job.call])
        except Lost as lost:
            self._replace(job.call.worker, lost)
            return False
        if job.scoring is None:
            worker = self.reward_workers[next(self._reward_turns) % len(self.reward_workers)]
            place = self.rewards.at(job.chunk.step), job.chunk.step, job.chunk.first_slot
            job.scoring = self.hosts.call(worker, "serve", job.rolling.outputs[0], *place, results=2)
        else:
            job.done = True
        return True

    def _roll(self, chunk: Chunk) -> Call:
        """A rank gets the chunks that it will learn from, since it keeps what it computes for them."""
        turn = chunk.first_slot // self.plan.groups_per_chunk if self.plan.ranks_roll_out else next(self._rollout_turns)
        worker = self.rollout_workers[turn % len(self.rollout_workers)]
        return self.hosts.call(worker, "roll_out", chunk, results=2)

    def _replace(self, old: Worker, cause: Lost) -> None:
        """A failure of the replacement, or the loss of a rank or a node, is the caller's to handle."""
        if old in self._learners.ranks:
            raise cause
        self.hosts.wait(self._exporting)  # A rank that fails to send its weights takes their receivers with it.
        self.hosts.dismiss(old)
        self._note_failure(cause)
        say(f"Replacing {old.name}, and redoing its work.")
        rolls = old in self.rollout_workers
        team = self.rollout_workers if rolls else self.reward_workers
        index = team.index(old)
        starting = [self._hire_rollout_worker(index) if rolls else self._hire_reward_worker(index)]
        team[index] = starting[0].worker
        if rolls:
            starting.append(self.hosts.call(team[index], "load", *self._published))
        self.hosts.wait(starting, starting=True)
        for job in (job for jobs in self._jobs.values() for job in jobs):
            if not job.done and job.call.worker is old:
                job.rolling, job.scoring = self._roll(job.chunk), None

    def _hire_rollout_worker(self, index: int) -> Call:
        worker = self.hosts.spawn(f"rollout worker {index}", self.plan.rollouts[index])
        model = self._model.deliver(self.hosts, worker)
        return self.hosts.build(worker, roles.rollout_worker, self.config, model, self.plan.engine, worker.scratch)

    def _hire_reward_worker(self, index: int) -> Call:
        worker = self.hosts.spawn(f"reward worker {index}", self.plan.rewards[index], gpu=self.config.scoring.use_gpu)
        verifier = self._verifier.deliver(self.hosts, worker) if self._verifier else None
        return self.hosts.build(worker, roles.reward_worker, self.config, verifier)
