"""Chunks on their way through the rollout and reward workers. A lost worker is replaced, and its chunks redone."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from itertools import count
from typing import Any

from contour_rl.cluster import roles
from contour_rl.cluster.config import TrainRun
from contour_rl.cluster.hosts import Call, Hosts, Lost, Worker, deliver_model
from contour_rl.cluster.plan import Plan
from contour_rl.data.records import Chunk
from contour_rl.data.sample import Sample
from contour_rl.monitor.terminal import say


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
    def __init__(self, hosts: Hosts, config: TrainRun, plan: Plan, note_failure: Callable[[Lost], None]) -> None:
        """The workers start in the background. `note_failure` raises when there have been too many."""
        self.hosts, self.config, self.plan, self._note_failure = hosts, config, plan, note_failure
        self._starting = [self._hire_rollout_worker(index) for index in range(len(plan.rollouts))]
        self.rollout_workers = [call.worker for call in self._starting]
        self._starting += [self._hire_reward_worker(index) for index in range(len(plan.rewards))]
        self.reward_workers = [call.worker for call in self._starting[len(plan.rollouts) :]]
        self._jobs: dict[int, list[Job]] = {}
        self._rollout_turns, self._reward_turns = count(), count()

    def await_start(self) -> None:
        self.hosts.wait(self._starting, starting=True)

    def publish(self, version: int, weights: Call) -> None:
        """Each worker takes them up after the chunks that it has been given."""
        self.hosts.wait([weights])
        self._published = version, weights.outputs[0]
        for worker in self.rollout_workers:
            self.hosts.call(worker, "load", *self._published)

    def due(self, step: int) -> list[int]:
        """The steps that may be rolled out now that `step` is next, and have not been."""
        ahead = range(step, min(step + self.plan.staleness, self.config.steps) + 1)
        return [later for later in ahead if later not in self._jobs]

    def roll_out(self, step: int, samples: list[Sample]) -> None:
        size = self.plan.groups_per_chunk
        chunks = (Chunk(step, slot, samples[slot : slot + size]) for slot in range(0, len(samples), size))
        self._jobs[step] = [Job(chunk, self._roll(chunk)) for chunk in chunks]

    def scored(self, step: int) -> list[tuple[Any, ...]]:
        """The groups, views and scores of each of the step's chunks, which stay where they were made."""
        heard: dict[Worker, float] = {}
        while not all(job.done for job in self._jobs[step]):
            running = {job.call: job for jobs in self._jobs.values() for job in jobs if not job.done}
            for call in self.hosts.finished(list(running), 1):
                heard.pop(call.worker, None)
                if (job := running.pop(call)).call is call and not self._advance(job):
                    heard.clear()
            now, limit = time.monotonic(), self.config.cluster.timeout_seconds
            for worker in {call.worker for call, job in running.items() if job.call is call}:
                if now - heard.setdefault(worker, now) > limit:
                    self._replace(worker, Lost(f"{worker.name} has finished nothing for {limit:.0f} s"))
                    heard.clear()
        return [(*job.rolling.outputs, *job.call.outputs) for job in self._jobs.pop(step)]

    def _advance(self, job: Job) -> bool:
        """Move on a job whose call has ended. Gives whether it ended well."""
        try:
            self.hosts.wait([job.call])
        except Lost as lost:
            self._replace(job.call.worker, lost)
            return False
        if job.scoring is None:
            worker = self.reward_workers[next(self._reward_turns) % len(self.reward_workers)]
            job.scoring = self.hosts.call(worker, "score", job.rolling.outputs[0])
        else:
            job.done = True
        return True

    def _roll(self, chunk: Chunk) -> Call:
        worker = self.rollout_workers[next(self._rollout_turns) % len(self.rollout_workers)]
        return self.hosts.call(worker, "roll_out", chunk, results=2)

    def _replace(self, old: Worker, cause: Lost) -> None:
        """A failure of the replacement, or the loss of a node, is the caller's to handle."""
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
        model = deliver_model(self.hosts, worker, self.config.model)
        return self.hosts.build(worker, roles.rollout_worker, self.config, model, self.plan.engine, worker.scratch)

    def _hire_reward_worker(self, index: int) -> Call:
        worker = self.hosts.spawn(f"reward worker {index}", self.plan.rewards[index], gpu=False)
        return self.hosts.build(worker, roles.reward_worker, self.config)
