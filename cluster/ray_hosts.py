"""Workers as Ray actors. No file system is taken to be shared: files go through the object store."""

import errno
import os
import re
import time
import uuid
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import ray
from ray.util.metrics import Gauge
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy, PlacementGroupSchedulingStrategy

from contour_rl.cluster.actor import Actor
from contour_rl.cluster.config import ClusterConfig
from contour_rl.cluster.hosts import STARTUP_SECONDS, Call, Lost, Worker
from contour_rl.cluster.plan import Plan
from contour_rl.cluster.seats import Seats, alive_nodes
from contour_rl.data import scratch
from contour_rl.data.errors import UserError
from contour_rl.data.folders import move_files, remove
from contour_rl.monitor.terminal import say

ANNOUNCED = ("throughput/", "time/", "workers/", "queue/", "reward/", "rollout/")
PIECE = 64 << 20
GPU_SHARE = 0.01
"""A seat holds its whole GPU. Any share of it makes Ray show that GPU to the worker."""


class RayHosts:
    def __init__(self, config: ClusterConfig, environment: dict[str, str]) -> None:
        self._config, self._environment = config, environment
        self._job, self._here = uuid.uuid4().hex[:12], ray.get_runtime_context().get_node_id()
        # Ray's record of every call would grow in the head's memory, and cost the driver time.
        self._actor: Any = ray.remote(num_cpus=0, enable_task_events=False)(Actor)
        self._gauges: dict[str, Gauge] = {}

    def free_gpus(self) -> int:
        """If all are taken, the run plans for them and waits."""
        return int(ray.available_resources().get("GPU", 0)) or int(ray.cluster_resources().get("GPU", 0))

    def capacity(self) -> tuple[int, int]:
        return self._seats.capacity()

    @contextmanager
    def reserve(self, plan: Plan) -> Iterator[None]:
        self._seats = Seats(plan, 0 if self._config.address == "local" else self._config.wait_seconds)
        try:
            yield
        finally:
            self._seats.close()
            self._sweep()

    def spawn(self, name: str, seat: int, *, gpu: bool = True) -> Worker:
        seats, threads = self._seats, self._seats.threads(seat) if gpu else 1
        if self._config.address == "local":
            threads = min(threads, int(os.environ.get("OMP_NUM_THREADS") or threads))
        share = GPU_SHARE if gpu and seat < seats.plan.gpus else 0
        hidden = {} if share else {"CUDA_VISIBLE_DEVICES": ""}  # Ray shows every GPU to a worker that asks for none.
        there = PlacementGroupSchedulingStrategy(seats.group, seat)
        actor = self._actor.options(num_gpus=share, scheduling_strategy=there)
        actor = actor.remote(name, self._job, self._environment | hidden, threads)
        worker = Worker(name, actor, Path())
        worker.node, worker.scratch, process = self._ask(worker, actor.settle.remote())
        say(f"{name.capitalize()} is process {process} on {seats.address(seat)}.")
        return worker

    def dismiss(self, worker: Worker) -> None:
        ray.kill(worker.handle)
        self._require_nodes()
        self._on_node(worker.node, remove, worker.scratch)

    def build(self, worker: Worker, build: Callable[..., object], *args: Any) -> Call:
        *outputs, receipt = worker.handle.build.options(num_returns=2).remote(build, *args)
        return Call(worker, outputs, receipt)

    def call(self, worker: Worker, method: str, *args: Any, results: int = 1) -> Call:
        *outputs, receipt = worker.handle.call.options(num_returns=results + 1).remote(method, results, *args)
        return Call(worker, outputs, receipt)

    def finished(self, calls: Sequence[Call], seconds: float) -> list[Call]:
        receipts = [call.receipt for call in calls]
        if not ray.wait(receipts, timeout=seconds)[0]:
            return []
        done = set(ray.wait(receipts, num_returns=len(receipts), timeout=0)[0])
        return [call for call in calls if call.receipt in done]

    def wait(self, calls: Sequence[Call], *, starting: bool = False) -> None:
        """A failure is raised as soon as it comes, since other ranks may be waiting for the one that failed."""
        patience = max(self._config.timeout_seconds, STARTUP_SECONDS * starting)
        deadline = time.monotonic() + patience
        while calls:
            if done := self.finished(calls, 5):
                for call in done:
                    call.cost = _get(call.worker, call.receipt)
                calls, deadline = [call for call in calls if call not in done], time.monotonic() + patience
            elif time.monotonic() > deadline:
                raise Lost(f"{calls[0].worker.name} has finished nothing for {patience:.0f} s")
            else:
                self._require_nodes()

    def results(self, calls: Sequence[Call]) -> list[Any]:
        self.wait(calls)
        return [_get(call.worker, call.outputs[-1], self._config.timeout_seconds) for call in calls]

    def rendezvous(self, workers: Sequence[Worker]) -> str:
        """On one node, a file: torch's TCP store listens on every address."""
        first = workers[0]
        if all(worker.node == first.node for worker in workers):
            return (first.scratch / "rendezvous").as_uri()
        return f"tcp://{self._ask(first, first.handle.free_address.remote())}"

    def deliver(self, worker: Worker, files: Sequence[Path]) -> Path:
        """Each node gets a file once."""
        if worker.node == self._here:
            return files[0].parent
        stamps = [(str(path), path.stat().st_size, path.stat().st_mtime_ns) for path in files]
        folder = worker.scratch.parent / f"files-{zlib.crc32(repr(stamps).encode()):08x}"
        present = self._ask(worker, worker.handle.sizes.remote(folder))
        for path in files:
            if present.get(path.name) != (size := path.stat().st_size):
                with path.open("rb") as file:
                    for start in range(0, size or 1, PIECE):
                        self._ask(worker, worker.handle.write.remote(folder / path.name, start, file.read(PIECE)))
        return folder

    def collect(self, worker: Worker, folder: Path, into: Path) -> None:
        if worker.node == self._here:
            move_files(folder, into)
            return
        if not (sizes := self._ask(worker, worker.handle.sizes.remote(folder))):
            raise Lost(f"what {worker.name} wrote to {folder} is gone")
        for name, size in sizes.items():
            with (into / name).open("wb") as file:
                for start in range(0, size, PIECE):
                    file.write(self._ask(worker, worker.handle.read.remote(folder / name, start, PIECE)))
        self._on_node(worker.node, remove, folder)

    def announce(self, run: str, figures: Mapping[str, float]) -> None:
        if not self._gauges and find_spec("opencensus"):  # Without the cluster extra, Ray serves no metrics.
            (node,) = (node for node in ray.nodes() if node["NodeID"] == self._here)
            address = f"http://{node['NodeManagerAddress']}:{node['MetricsExportPort']}/metrics"
            say(f"Prometheus can scrape {address} with Ray's token.")
        for figure, value in figures.items():
            if figure.startswith(ANNOUNCED):
                family, *worker, last = figure.split("/")
                if (name := f"contour_rl_{family}_{last}") not in self._gauges:
                    self._gauges[name] = Gauge(name, f"{family}/{last} of contour-rl", tag_keys=("run", "worker"))
                self._gauges[name].set(value, {"run": run, "worker": "".join(worker) or "all"})

    def _ask(self, worker: Worker, reference: Any) -> Any:
        self.wait([Call(worker, [], reference)], starting=True)
        return _get(worker, reference)

    def _require_nodes(self) -> None:
        """Ray would wait for ever to put a lost seat somewhere else."""
        if lost := self._seats.lost_nodes():
            raise Lost(f"the node {' and '.join(lost)} is gone")

    def _sweep(self) -> None:
        """Clear the other nodes' scratch folders. What is missed goes when the next run starts there."""
        if tasks := [
            self._on_node(node, _sweep_soon) for node in alive_nodes() & set(self._seats.nodes) - {self._here}
        ]:
            ray.wait(tasks, num_returns=len(tasks), timeout=10)

    def _on_node(self, node: str, function: Callable[..., None], *args: Any) -> Any:
        there = NodeAffinitySchedulingStrategy(node, soft=False)
        return ray.remote(num_cpus=0, max_retries=0, scheduling_strategy=there)(function).remote(*args)


def _get(worker: Worker, reference: Any, timeout: float | None = None) -> Any:
    try:
        return ray.get(reference, timeout=timeout)
    except ray.exceptions.RayTaskError as error:
        cause = getattr(error, "cause", error)
        if isinstance(cause, UserError):
            raise UserError(str(cause)) from None
        if isinstance(cause, OSError) and cause.errno in (errno.ENOSPC, errno.EDQUOT):
            raise UserError(f"{worker.name} can't write to {worker.scratch.parent}: {cause.strerror}") from None
        trace = re.sub(r"\x1b\[\d+m", "", str(error)).strip()
        raise Lost(f"{worker.name} failed:\n{trace}") from None
    except ray.exceptions.RayError as error:
        raise Lost(f"{worker.name} died: {_reason(error)}") from None


def _reason(error: Exception) -> str:
    """The last of Ray's many lines says most."""
    return (
        str(error).strip().splitlines()[-1].strip().partition(" Some common causes")[0].partition(" There are some")[0]
    )


def _sweep_soon() -> None:
    time.sleep(0.5)  # The workers are still ending.
    scratch.sweep()
