"""The Ray actor that holds one worker."""

import os
import socket
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psutil
import ray

from contour_rl.cluster.connect import allocated_cores
from contour_rl.cluster.hosts import Cost, costed
from contour_rl.data.scratch import Scratch


class Actor:
    def __init__(self, name: str, job: str, environment: dict[str, str], threads: int) -> None:
        """The actors of one `job` on a node share a folder."""
        self.name = name
        self._failure: Exception | None = None
        self._node = ray.get_runtime_context().get_node_id()
        self._scratch = Scratch(f"{job}-{self._node[:8]}")
        os.environ.update(environment, OMP_NUM_THREADS=str(min(threads, allocated_cores())))
        # gloo would take whatever address the host's name has, which is often a loopback one.
        for interface, addresses in psutil.net_if_addrs().items():
            if any(own.address == ray.util.get_node_ip_address() for own in addresses):
                os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)

    def __repr__(self) -> str:
        """Ray puts it before each line that the worker prints."""
        return getattr(self, "name", "worker")

    def settle(self) -> tuple[str, Path, int]:
        """Its node, a folder of its own, and its process."""
        (folder := self._scratch.path / uuid.uuid4().hex).mkdir()
        return self._node, folder, os.getpid()

    def build(self, build: Callable[..., object], *args: Any) -> tuple[None, Cost]:
        def fill() -> None:
            self._worker = build(*args)

        return self._guarded(fill)

    def call(self, method: str, results: int, *args: Any) -> tuple[Any, ...]:
        """The results, and then their cost. Results among the arguments come straight from the object store."""
        result, cost = self._guarded(lambda: getattr(self._worker, method)(*_fetched(args)))
        return *([result] if results == 1 else result), cost

    def free_address(self) -> str:
        address = ray.util.get_node_ip_address()
        with socket.create_server((address, 0), family=socket.AF_INET6 if ":" in address else socket.AF_INET) as probe:
            return f"{f'[{address}]' if ':' in address else address}:{probe.getsockname()[1]}"

    def sizes(self, folder: Path) -> dict[str, int]:
        return {path.name: path.stat().st_size for path in folder.glob("*")}

    def read(self, file: Path, start: int, size: int) -> bytes:
        with file.open("rb") as opened:
            opened.seek(start)
            return opened.read(size)

    def write(self, file: Path, start: int, content: bytes) -> None:
        file.parent.mkdir(exist_ok=True)
        with file.open("ab" if start else "wb") as opened:
            opened.write(content)

    def _guarded(self, work: Callable[[], Any]) -> tuple[Any, Cost]:
        """A worker that failed, perhaps halfway through taking new weights, must serve no more."""
        if self._failure is not None:
            raise self._failure
        try:
            return costed(work)
        except Exception as error:
            self._failure = error
            raise


def _fetched(value: Any) -> Any:
    if isinstance(value, ray.ObjectRef):
        return ray.get(value)
    return type(value)(map(_fetched, value)) if type(value) in (list, tuple) else value
