"""Judging a model on samples, spread over workers."""

import math
from collections import deque
from collections.abc import Generator, Iterable, Iterator, Sequence
from itertools import cycle

from contour_rl.cluster import roles
from contour_rl.cluster.config import ClusterConfig
from contour_rl.cluster.hosts import Handle, Hosts, Pending, start_hosts
from contour_rl.data.records import Prediction
from contour_rl.data.sample import Sample
from contour_rl.evaluation.metrics import Outcome
from contour_rl.policy.names import locate

BATCHES_AHEAD = 3
"""For each worker. It bounds memory."""
Judged = tuple[Sample, Prediction, Outcome]


def evaluate(
    model: str, batches: Iterable[list[Sample]], true_boxes: bool, workers: int | None
) -> Generator[Judged, None, None]:
    """By default there is a worker for each GPU. One worker needs no Ray."""
    locate(model)
    if workers is None:
        import torch

        workers = max(1, torch.cuda.device_count())
    with start_hosts(ClusterConfig(address="local" if workers > 1 else "none")) as hosts:
        gpus = 100 // math.ceil(workers / hosts.gpus) / 100 if hosts.gpus else 0
        threads = max(1, hosts.cores // workers)
        team = [hosts.spawn(roles.evaluator, model, gpus=gpus, threads=threads) for _ in range(workers)]
        yield from judged(hosts, team, batches, true_boxes)


def judged(
    hosts: Hosts, workers: Sequence[Handle], batches: Iterable[list[Sample]], true_boxes: bool = False
) -> Iterator[Judged]:
    """In the order of the samples."""
    running: deque[tuple[list[Sample], Pending]] = deque()

    def oldest() -> list[Judged]:
        batch, pending = running.popleft()
        (results,) = hosts.wait([pending])
        return [(sample, found, outcome) for sample, (found, outcome) in zip(batch, results, strict=True)]

    for batch, worker in zip(batches, cycle(workers)):
        running.append((batch, hosts.call(worker, "judge", batch, true_boxes)))
        if len(running) > BATCHES_AHEAD * (len(workers) - 1):
            yield from oldest()
    while running:
        yield from oldest()
