"""The workers of each role, addressed as one."""

from collections.abc import Iterable, Sequence
from itertools import cycle
from pathlib import Path
from typing import Any

from contour_rl.cluster import roles
from contour_rl.cluster.config import SftRun, TrainRun
from contour_rl.cluster.evaluation import judged
from contour_rl.cluster.hosts import Hosts, Pending
from contour_rl.data.records import Chunk, Prediction
from contour_rl.data.sample import Sample
from contour_rl.data.tally import Tally
from contour_rl.evaluation.metrics import Metrics, summarise


def _threads(hosts: Hosts, workers: int) -> int:
    """The roles take turns, so each may use all the cores."""
    return max(1, hosts.cores // workers)


class Learners:
    def __init__(self, hosts: Hosts, config: SftRun | TrainRun, gpus: float) -> None:
        self.hosts = hosts
        count, rendezvous = config.learner.workers, Path(hosts.scratch, "learners").as_uri()
        self.ranks = [
            hosts.spawn(roles.learner, config, rank, rendezvous, gpus=gpus, threads=_threads(hosts, count))
            for rank in range(count)
        ]

    def update(self, step: int, batch: Any) -> Tally:
        return Tally(self._all("update", step, batch))

    def weights(self) -> Pending:
        return self.hosts.call(self.ranks[0], "weights")

    def evaluate(self, batches: Iterable[list[Sample]]) -> Metrics:
        return summarise([outcome for *_, outcome in judged(self.hosts, self.ranks, batches)])

    def predict(self, samples: list[Sample]) -> list[Prediction]:
        return self._first("predict", samples)

    def check(self, groups: Pending, views: Pending, temperature: float, worker: str) -> float:
        return self._first("check", groups, views, temperature, worker)

    def export(self, folder: Path) -> None:
        self._first("export", folder)

    def save(self, folder: Path) -> None:
        self._all("save", folder)

    def restore(self, folder: Path, step: int) -> None:
        self._all("restore", folder, step)

    def _first(self, method: str, *args: Any) -> Any:
        return self.hosts.wait([self.hosts.call(self.ranks[0], method, *args)])[0]

    def _all(self, method: str, *args: Any) -> list[Any]:
        return self.hosts.wait([self.hosts.call(rank, method, *args) for rank in self.ranks])


class Rollouts:
    def __init__(self, hosts: Hosts, config: TrainRun, gpus: float, engine: str) -> None:
        self.hosts, self.config, self.engine = hosts, config.rollout, engine
        count = config.rollout.workers
        self.workers = [
            hosts.spawn(roles.rollout_worker, config, engine, hosts.scratch, gpus=gpus, threads=_threads(hosts, count))
            for _ in range(count)
        ]

    def publish(self, version: int, weights: Pending) -> None:
        self.hosts.wait([self.hosts.call(worker, "load", version, weights) for worker in self.workers])

    def roll_out(self, step: int, samples: list[Sample]) -> tuple[list[Pending], list[Pending]]:
        """The groups of each chunk, and the views of their photos, which only the learners need."""
        size = self.config.groups_per_chunk
        chunks = [Chunk(step, slot, samples[slot : slot + size]) for slot in range(0, len(samples), size)]
        made = [self.hosts.call(w, "roll_out", chunk, results=2) for chunk, w in zip(chunks, cycle(self.workers))]
        return [groups for groups, _ in made], [views for _, views in made]

    def check_against(self, learners: Learners, samples: list[Sample]) -> float:
        """The largest gap between an engine's log-probs and the learner's. Too large a gap is an error."""
        probe = Chunk(0, 0, samples[: min(4, self.config.groups_per_chunk)])
        gaps = []
        for index, worker in enumerate(self.workers):
            groups, views = self.hosts.call(worker, "roll_out", probe, results=2)
            name = f"rollout worker {index} ({self.engine})"
            gaps.append(learners.check(groups, views, self.config.temperature, name))
        return max(gaps)


class Rewards:
    def __init__(self, hosts: Hosts, config: TrainRun) -> None:
        self.hosts = hosts
        self.workers = [hosts.spawn(roles.reward_worker, config) for _ in range(config.scoring.workers)]

    def score(self, chunks: Sequence[Pending]) -> list[Pending]:
        return [self.hosts.call(worker, "score", groups) for groups, worker in zip(chunks, cycle(self.workers))]
