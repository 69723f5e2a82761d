"""Workers as actors, on a private Ray that starts and stops with the run."""

import logging
import os
import secrets
import site
from collections.abc import Callable
from pathlib import Path
from typing import Any

import ray

from contour_rl.cluster.hosts import Handle, Pending
from contour_rl.data.errors import UserError


@ray.remote(num_cpus=0)
class Actor:
    """Holds one worker, and fetches the results that its arguments refer to straight from the object store."""

    def __init__(self, environment: dict[str, str]) -> None:
        os.environ.update(environment)

    def build(self, build: Callable[..., object], *args: Any) -> None:
        self.worker = build(*args)

    def call(self, method: str, *args: Any) -> Any:
        return getattr(self.worker, method)(*_fetched(args))


def _fetched(value: Any) -> Any:
    if isinstance(value, ray.ObjectRef):
        return ray.get(value)
    return type(value)(map(_fetched, value)) if type(value) in (list, tuple) else value


class RayHosts:
    def __init__(self, scratch: str) -> None:
        self.scratch = scratch
        self._building: list[Pending] = []
        self._home = str(Path.home())
        # Ray asks cloud metadata servers where it is, and no switch stops it but this file in its home.
        # So Ray's own processes get a private home, and the workers get the user's back.
        Path(scratch, "ray_bootstrap_config.yaml").write_text("{}")
        os.environ.update(HOME=scratch, PYTHONUSERBASE=site.getuserbase())
        os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex(32))
        os.environ.setdefault("RAY_worker_niceness", "0")  # At Ray's 15, any other busy program starves the workers.
        os.environ.setdefault("RAY_enable_worker_prestart", "0")
        try:
            ray.init(address="local", include_dashboard=False, logging_level=logging.ERROR)
        finally:
            os.environ["HOME"] = self._home
        # Ray counts a container's quota, but not the cores that this process is pinned to.
        available = min(int(ray.cluster_resources().get("CPU", 1)), len(os.sched_getaffinity(0)))
        self.cores = int(os.environ.get("OMP_NUM_THREADS") or available)
        self.gpus = int(ray.cluster_resources().get("GPU", 0))

    def spawn(self, build: Callable[..., object], *args: Any, gpus: float = 0, threads: int = 1) -> Handle:
        environment = {"HOME": self._home, "OMP_NUM_THREADS": str(threads)}
        actor = Actor.options(num_gpus=gpus).remote(environment)  # type: ignore[attr-defined]
        if gpus:  # Ray packs shares of GPUs as they come, so each must have its place before the next asks.
            ray.get(actor.__ray_ready__.remote())
        self._building.append(actor.build.remote(build, *args))
        return actor

    def call(self, worker: Handle, method: str, *args: Any, results: int = 1) -> Pending:
        return worker.call.options(num_returns=results).remote(method, *args)

    def wait(self, pending: list[Pending]) -> list[Any]:
        """Raise a failure as soon as it comes: the other ranks may be waiting for the one that failed."""
        building, self._building = self._building, []
        try:
            for unfinished in (building, pending):
                while unfinished:
                    finished, unfinished = ray.wait(unfinished)
                    ray.get(finished)
            return ray.get(pending)
        except ray.exceptions.RayTaskError as error:
            if isinstance(error.cause, UserError):
                raise error.cause from None
            raise

    def close(self) -> None:
        ray.shutdown()
