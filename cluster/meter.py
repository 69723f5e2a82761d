"""Where a step's time goes, by stage and by worker."""

import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

from contour_rl.cluster.hosts import Call


class Meter:
    """A step lasts from one reading to the next, so its rates are counts over the wall time, with nothing left out."""

    def __init__(self) -> None:
        self.restart()

    def restart(self) -> None:
        self._started = time.perf_counter()
        self._seconds: dict[str, dict[str, float]] = defaultdict(lambda: defaultdict(float))
        self._work: dict[str, Counter[str]] = defaultdict(Counter)
        self._laps: dict[tuple[str, str], float] = defaultdict(float)
        self._peaks: dict[str, float] = {}

    def charge(self, stage: str, call: Call, **work: int) -> None:
        """Count a call that has been waited for, and how much of each kind of `work` it did."""
        worker = "workers/" + call.worker.name.replace(" worker", "").replace(" rank", "").replace(" ", "_")
        self._seconds[stage][worker] += call.cost.seconds
        for lap, seconds in call.cost.laps.items():
            self._laps[f"time/{stage}_{lap}_s", worker] += seconds
            self.peak(f"time/{stage}_{lap}_s", self._laps[f"time/{stage}_{lap}_s", worker])
        for name in ("throughput", worker):
            self._work[name].update(work)
        if call.cost.gpu_bytes:
            self.peak(f"{worker}/gpu_gib", call.cost.gpu_bytes / 2**30)

    def count(self, **work: int) -> None:
        self._work["throughput"].update(work)

    def peak(self, name: str, value: float) -> None:
        self._peaks[name] = max(value, self._peaks.get(name, value))

    @contextmanager
    def timing(self, stage: str) -> Iterator[None]:
        """Count what the driver does itself, or waits for."""
        started = time.perf_counter()
        yield
        self._seconds[stage]["driver"] += time.perf_counter() - started

    def read(self) -> dict[str, float]:
        """A stage takes as long as its busiest worker, and whatever the driver adds."""
        wall = time.perf_counter() - self._started
        figures = {f"{who}/{kind}_per_s": n / wall for who, work in self._work.items() for kind, n in work.items()}
        figures["time/step_s"] = wall
        for stage, by_worker in self._seconds.items():
            figures[f"time/{stage}_s"] = by_worker.pop("driver", 0) + max(by_worker.values(), default=0)
            for worker, seconds in by_worker.items():
                figures[f"{worker}/busy"] = figures.get(f"{worker}/busy", 0) + seconds / wall
        figures, started = figures | self._peaks, self._started + wall
        self.restart()
        self._started = started
        return figures
