"""Where workers run. They are plain objects, and the loops reach them through this interface alone."""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from typing import Any, Protocol

from contour_rl.cluster.config import ClusterConfig
from contour_rl.cluster.offline import keep_local

Handle = Any
Pending = Any
"""A result that may be on its way. It can be passed to another call, also inside lists and tuples."""


class Hosts(Protocol):
    cores: int
    gpus: int
    scratch: str
    """A folder that lasts as long as the workers."""

    def spawn(self, build: Callable[..., object], *args: Any, gpus: float = 0, threads: int = 1) -> Handle:
        """Make a worker by `build(*args)`."""

    def call(self, worker: Handle, method: str, *args: Any, results: int = 1) -> Pending:
        """Calls to one worker run in order. With several `results`, gives a `Pending` for each."""

    def wait(self, pending: list[Pending]) -> list[Any]: ...


class InProcess:
    """No Ray: a call runs at once, here."""

    def __init__(self, scratch: str) -> None:
        import torch

        self.cores = torch.get_num_threads()
        self.gpus = min(1, torch.cuda.device_count())
        self.scratch = scratch

    def spawn(self, build: Callable[..., object], *args: Any, gpus: float = 0, threads: int = 1) -> Handle:
        return build(*args)

    def call(self, worker: Handle, method: str, *args: Any, results: int = 1) -> Pending:
        return getattr(worker, method)(*args)

    def wait(self, pending: list[Pending]) -> list[Any]:
        return pending


@contextmanager
def start_hosts(config: ClusterConfig) -> Iterator[Hosts]:
    keep_local()
    with tempfile.TemporaryDirectory(prefix="contour-rl-") as scratch:
        if config.address == "none":
            yield InProcess(scratch)
        else:
            from contour_rl.cluster.ray_hosts import RayHosts

            with closing(RayHosts(scratch)) as hosts:
                yield hosts
