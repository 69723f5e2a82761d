"""Where workers run. They are plain objects, and the loops reach them through this interface alone."""

import time
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, closing, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from contour_rl.cluster.config import ClusterConfig, SftRun, TrainRun
from contour_rl.cluster.offline import keep_local
from contour_rl.cluster.plan import Plan
from contour_rl.data import stopwatch
from contour_rl.data.errors import UserError
from contour_rl.data.folders import move_files
from contour_rl.data.scratch import Scratch

STARTUP_SECONDS = 1200


class Lost(Exception):
    """A worker died, hung or raised, or something that it needed went down with a node."""


class Unmet(UserError):
    """The cluster lacks what a plan needs."""


@dataclass(eq=False)
class Worker:
    name: str
    handle: Any
    scratch: Path
    """A folder of its own, on its node."""
    node: str = ""


class Cost(NamedTuple):
    seconds: float = 0
    gpu_bytes: int = 0
    """The most that the worker's process has held."""
    laps: Mapping[str, float] = {}


def costed(work: Callable[[], Any]) -> tuple[Any, Cost]:
    stopwatch.restart()
    started = time.perf_counter()
    result = work()
    cuda = stopwatch.cuda()
    return result, Cost(time.perf_counter() - started, cuda.max_memory_reserved() if cuda else 0, stopwatch.restart())


@dataclass(eq=False)
class Call:
    worker: Worker
    outputs: list[Any]
    """Results that may be on their way. They can be passed to other calls, also inside lists and tuples."""
    receipt: Any = None
    cost: Cost = field(default_factory=Cost)
    """Known once it has been waited for."""


class Hosts(Protocol):
    def free_gpus(self) -> int: ...

    def capacity(self) -> tuple[int, int]:
        """The real cores and the GPUs that the reserved plan holds, or that nothing holds."""

    def reserve(self, plan: Plan) -> AbstractContextManager[None]:
        """Hold the plan's seats. Their workers end with the block."""

    def spawn(self, name: str, seat: int, *, gpu: bool = True) -> Worker:
        """An empty worker, which sees its seat's GPU if it has one and `gpu` is set."""

    def dismiss(self, worker: Worker) -> None:
        """End a worker. Raises `Lost` if a seat has gone with its node."""

    def build(self, worker: Worker, build: Callable[..., object], *args: Any) -> Call:
        """Fill a worker with `build(*args)`."""

    def call(self, worker: Worker, method: str, *args: Any, results: int = 1) -> Call:
        """Calls to one worker run in order. Once one has failed, all that follow do."""

    def finished(self, calls: Sequence[Call], seconds: float) -> list[Call]:
        """Those that have ended, well or badly, as soon as there are any or the time is up."""

    def wait(self, calls: Sequence[Call], *, starting: bool = False) -> None:
        """Raise `Lost` or `UserError` as soon as one fails, or if none ends in the time that it is allowed."""

    def results(self, calls: Sequence[Call]) -> list[Any]:
        """Wait, and fetch each call's last result."""

    def rendezvous(self, workers: Sequence[Worker]) -> str:
        """Where these workers can meet, as torch's `init_method`."""

    def deliver(self, worker: Worker, files: Sequence[Path]) -> Path:
        """A folder on the worker's node that holds these files of one folder here."""

    def collect(self, worker: Worker, folder: Path, into: Path) -> None:
        """Move the files of a folder on the worker's node into one here."""

    def announce(self, run: str, figures: Mapping[str, float]) -> None:
        """Put a step's figures on Ray's Prometheus endpoint."""


class InProcess:
    """No Ray: a call runs at once, here."""

    def __init__(self, scratch: Path) -> None:
        self._scratch = scratch

    def free_gpus(self) -> int:
        import torch

        return min(1, torch.cuda.device_count())

    def capacity(self) -> tuple[int, int]:
        """There is no seat for a worker of its own, whatever the machine has."""
        return 0, 0

    @contextmanager
    def reserve(self, plan: Plan) -> Iterator[None]:
        if plan.gpus != (found := self.free_gpus()):
            how = "hide it with CUDA_VISIBLE_DEVICES" if found > plan.gpus else "use cluster.address=local"
            raise UserError(f"the plan is {plan.describe()}, and without Ray a run has {found} GPUs: {how}")
        yield

    def spawn(self, name: str, seat: int, *, gpu: bool = True) -> Worker:
        (scratch := self._scratch / uuid.uuid4().hex).mkdir()
        return Worker(name, None, scratch)

    def dismiss(self, worker: Worker) -> None:
        worker.handle = None

    def build(self, worker: Worker, build: Callable[..., object], *args: Any) -> Call:
        worker.handle = build(*args)
        return Call(worker, [None])

    def call(self, worker: Worker, method: str, *args: Any, results: int = 1) -> Call:
        result, cost = costed(lambda: getattr(worker.handle, method)(*args))
        return Call(worker, [result] if results == 1 else list(result), cost=cost)

    def finished(self, calls: Sequence[Call], seconds: float) -> list[Call]:
        return list(calls)

    def wait(self, calls: Sequence[Call], *, starting: bool = False) -> None:
        pass

    def results(self, calls: Sequence[Call]) -> list[Any]:
        return [call.outputs[-1] for call in calls]

    def rendezvous(self, workers: Sequence[Worker]) -> str:
        return ""

    def deliver(self, worker: Worker, files: Sequence[Path]) -> Path:
        return files[0].parent

    def collect(self, worker: Worker, folder: Path, into: Path) -> None:
        move_files(folder, into)

    def announce(self, run: str, figures: Mapping[str, float]) -> None:
        pass


def room_for_workers(config: SftRun | TrainRun, plan: Plan, cores: int, gpus: int) -> dict[str, str]:
    """The stages whose next worker would have a core, and a GPU if it needs one, with the settings to raise for it."""

    def has_core(team: Sequence[int]) -> bool:
        """Teams that take turns share their seats."""
        shares = not plan.staleness and len(team) < plan.seats
        return cores >= plan.seats + (not shares)

    room = {}
    for stage, team in (("learner", plan.learners), ("rollout", plan.rollouts)):
        if team and not plan.ranks_roll_out and has_core(team) and (not plan.gpus or gpus > plan.gpus):
            capped = plan.gpus > 0 and config.cluster.gpus == plan.gpus
            room[stage] = f"{stage}.workers" + " and cluster.gpus" * capped
    if isinstance(config, TrainRun):
        # With use_gpu, each takes a rollout worker's seat.
        spare_seat = len(plan.rewards) < len(set(plan.rollouts)) and cores >= plan.seats
        if spare_seat if config.scoring.use_gpu else has_core(plan.rewards):
            room["reward"] = "scoring.workers"
    return room


@contextmanager
def start_hosts(config: ClusterConfig) -> Iterator[Hosts]:
    with closing(Scratch()) as scratch:
        if config.address == "none":
            keep_local()
            yield InProcess(scratch.path)
            return
        from contour_rl.cluster.connect import connect

        with connect(config.address, scratch.path) as environment:
            from contour_rl.cluster.ray_hosts import RayHosts

            yield RayHosts(config, environment)
