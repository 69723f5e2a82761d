"""Judging a model on samples, spread over workers."""

from collections import deque
from collections.abc import Generator, Iterable, Iterator, Sequence
from itertools import cycle

from contour_rl.cluster import roles
from contour_rl.cluster.config import ClusterConfig
from contour_rl.cluster.hosts import Call, Hosts, Lost, Worker, start_hosts
from contour_rl.cluster.plan import plan_eval
from contour_rl.cluster.starting_model import StartingModel
from contour_rl.data.errors import UserError
from contour_rl.data.jsonlines import validated
from contour_rl.data.records import Prediction
from contour_rl.data.sample import Sample
from contour_rl.evaluation.metrics import Outcome

BATCHES_AHEAD = 3
"""For each worker. It bounds memory."""
Judged = tuple[Sample, Prediction, Outcome]


def evaluate(
    model: str, batches: Iterable[list[Sample]], true_boxes: bool, workers: int | None, address: str | None
) -> Generator[Judged, None, None]:
    """By default there is a worker for each GPU. One worker on this machine needs no Ray."""
    weights = StartingModel(model)
    if address is None:
        import torch

        address = "local" if (workers or torch.cuda.device_count()) > 1 else "none"
    with start_hosts(validated(ClusterConfig, {"address": address})) as hosts:
        plan = plan_eval(workers, hosts.free_gpus())
        with hosts.reserve(plan):
            try:
                team = [hosts.spawn(f"evaluation worker {n}", seat) for n, seat in enumerate(plan.evaluators)]
                calls = [hosts.build(one, roles.evaluator, weights.deliver(hosts, one)) for one in team]
                hosts.wait(calls, starting=True)
                yield from judged(hosts, team, batches, true_boxes)
            except Lost as lost:
                raise UserError(str(lost)) from None


def judged(
    hosts: Hosts, workers: Sequence[Worker], batches: Iterable[list[Sample]], true_boxes: bool = False
) -> Iterator[Judged]:
    """In the order of the samples."""
    running: deque[tuple[list[Sample], Call]] = deque()

    def oldest() -> list[Judged]:
        batch, call = running.popleft()
        (results,) = hosts.results([call])
        return [(sample, found, outcome) for sample, (found, outcome) in zip(batch, results, strict=True)]

    for batch, worker in zip(batches, cycle(workers)):
        running.append((batch, hosts.call(worker, "judge", batch, true_boxes)))
        if len(running) > BATCHES_AHEAD * (len(workers) - 1):
            yield from oldest()
    while running:
        yield from oldest()
