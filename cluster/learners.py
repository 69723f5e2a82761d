"""The learner's ranks, addressed as one."""

import uuid
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from contour_rl.cluster import roles
from contour_rl.cluster.config import SftRun, TrainRun
from contour_rl.cluster.evaluation import judged
from contour_rl.cluster.hosts import Call, Hosts
from contour_rl.cluster.meter import Meter
from contour_rl.cluster.plan import Plan
from contour_rl.cluster.starting_model import StartingModel
from contour_rl.data.records import Prediction
from contour_rl.data.sample import Sample
from contour_rl.data.tally import Tally
from contour_rl.evaluation.metrics import Metrics, summarise

MAX_SENDERS = 4
"""Of weights. More would cost the driver more time than they save."""


class Learners:
    def __init__(
        self, hosts: Hosts, config: SftRun | TrainRun, plan: Plan, model: StartingModel, meter: Meter, *given: object
    ) -> None:
        """The ranks start in the background. They are `given` whatever else their stage needs."""
        self.hosts, self._meter = hosts, meter
        self.ranks = [hosts.spawn(f"learner rank {rank}", seat) for rank, seat in enumerate(plan.learners)]
        models = [model.deliver(hosts, worker) for worker in self.ranks]
        rendezvous = hosts.rendezvous(self.ranks)
        self._starting = [
            hosts.build(worker, roles.learner, config, name, rank, len(self.ranks), rendezvous, *given)
            for rank, (worker, name) in enumerate(zip(self.ranks, models, strict=True))
        ]

    def await_start(self) -> None:
        self.hosts.wait(self._starting, starting=True)

    def start_update(self, step: int, chunks: Sequence[Any]) -> list[Call]:
        """The chunks are dealt out, so each travels to one rank alone."""
        shares = (list(chunks[rank :: len(self.ranks)]) for rank in range(len(self.ranks)))
        return [self.hosts.call(rank, "update", step, share) for rank, share in zip(self.ranks, shares, strict=True)]

    def finish_update(self, calls: Sequence[Call]) -> Tally:
        tally = Tally(self.hosts.results(calls))
        for call in calls:
            self._meter.charge("learner", call)
        return tally

    def weights(self) -> list[Call]:
        """Every rank has them all. Several send a shard each, since all ranks wait for the one that takes longest."""
        senders = self.ranks[:MAX_SENDERS]
        return [self.hosts.call(rank, "weights", shard, len(senders)) for shard, rank in enumerate(senders)]

    def evaluate(self, batches: Iterable[list[Sample]]) -> Metrics:
        return summarise([outcome for *_, outcome in judged(self.hosts, self.ranks, batches)])

    def predict(self, samples: list[Sample]) -> list[Prediction]:
        return self.first("predict", samples)

    def export(self, into: Path) -> None:
        """Write the model into a folder on the driver's node."""
        self.first("export", folder := self.ranks[0].scratch / uuid.uuid4().hex)
        self.hosts.collect(self.ranks[0], folder, into)

    def save(self, into: Path) -> None:
        self.all("save", folder := self.ranks[0].scratch / uuid.uuid4().hex)
        self.hosts.collect(self.ranks[0], folder, into)

    def restore(self, folder: Path, step: int) -> None:
        copies = [self.hosts.deliver(worker, sorted(folder.iterdir())) for worker in self.ranks]
        self.hosts.wait([self.hosts.call(w, "restore", copy, step) for w, copy in zip(self.ranks, copies, strict=True)])

    def first(self, method: str, *args: Any) -> Any:
        return self.hosts.results([self.hosts.call(self.ranks[0], method, *args)])[0]

    def all(self, method: str, *args: Any) -> list[Any]:
        return self.hosts.results([self.hosts.call(rank, method, *args) for rank in self.ranks])
