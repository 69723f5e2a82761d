"""The clocks of the host and the GPU, and the counts of each stage.

The host spends a fixed time on each launch and goes on. The GPU runs kernels in order, each no sooner than its launch.
A wait stops the host until the GPU is idle. The host's other work, such as decoding photos, takes no time here.
"""

import sys
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from simulation.backend import Observer
from simulation.calls import Call
from simulation.memory import Memory
from simulation.rules import READ

from modelling.roofline import Kernel, kernel_of

LAUNCH_SECONDS = 17e-6
WAIT_SECONDS = 10e-6
COPY_BYTES_PER_SECOND = 10e9


@dataclass
class Stage:
    kernels: int = 0
    launches: int = 0
    reads: int = 0
    uploads: int = 0
    flops: float = 0
    moved_bytes: float = 0
    gpu_seconds: float = 0
    wall_seconds: float = 0
    peak_bytes: int = 0
    kernel_counts: Counter[str] = field(default_factory=Counter)
    kernel_seconds: Counter[str] = field(default_factory=Counter)
    wait_sites: Counter[str] = field(default_factory=Counter)

    def add(self, other: "Stage") -> None:
        for name in (item.name for item in fields(self)):
            mine, theirs = getattr(self, name), getattr(other, name)
            setattr(self, name, max(mine, theirs) if name == "peak_bytes" else mine + theirs)


class Timeline(Observer):
    def __init__(self, memory: Memory, trust_graphs: bool) -> None:
        """Unless `trust_graphs`, each kernel of a replayed graph is charged a launch of its own."""
        self.memory = memory
        self.trust_graphs = trust_graphs
        self.stages: dict[str, Stage] = defaultdict(Stage)
        self._current = Stage()
        self._host = 0.0
        self._gpu = 0.0
        self._last_lap = 0.0

    def lap(self, name: str) -> None:
        """Give `name` all that was launched since the last lap, and the time by which that put off the end."""
        end = max(self._host, self._gpu)
        self._current.wall_seconds = end - self._last_lap
        self._current.peak_bytes = self.memory.peak_reserved
        self.stages[name].add(self._current)
        self._current = Stage()
        self._last_lap = end
        self.memory.reset_peaks()

    def ran(self, call: Call, result: Any) -> None:
        kernel = kernel_of(call, result)
        if kernel is not None:
            self._launch()
            self._execute(kernel)

    def captured(self, call: Call, result: Any) -> Kernel | None:
        kernel = kernel_of(call, result)
        if kernel is not None:
            self._launch()
        return kernel

    def replayed(self, notes: Sequence[Kernel | None]) -> None:
        if self.trust_graphs:
            self._launch()
        for kernel in filter(None, notes):
            if not self.trust_graphs:
                self._launch()
            self._execute(kernel)

    def recorded_event(self) -> None:
        self._launch()

    def waited(self, kind: str, copied_bytes: int) -> None:
        if kind == READ:
            self._current.reads += 1
        else:
            self._current.uploads += 1
        self._current.wait_sites[f"{kind} at {_product_line()}"] += 1
        self._host = max(self._host, self._gpu) + WAIT_SECONDS + copied_bytes / COPY_BYTES_PER_SECOND

    def _launch(self) -> None:
        self._current.launches += 1
        self._host += LAUNCH_SECONDS

    def _execute(self, kernel: Kernel) -> None:
        self._gpu = max(self._gpu, self._host) + kernel.seconds
        stage = self._current
        stage.kernels += 1
        stage.flops += kernel.flops
        stage.moved_bytes += kernel.moved_bytes
        stage.gpu_seconds += kernel.seconds
        stage.kernel_counts[kernel.name] += 1
        stage.kernel_seconds[kernel.name] += kernel.seconds


def _product_line() -> str:
    """Find the innermost caller in the product, apart from the helpers that wait on behalf of their callers."""
    frame = sys._getframe()
    while frame is not None:
        module = frame.f_globals.get("__name__", "")
        if module.startswith("contour_rl.") and not module.endswith((".stopwatch", ".tally")):
            path = Path(frame.f_code.co_filename)
            return f"{path.parent.name}/{path.name}:{frame.f_lineno}"
        frame = frame.f_back
    return "the benchmark"
