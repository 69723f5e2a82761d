"""Where the time inside a worker's call goes. On a GPU, laps are events in its queue, so a lap never waits for it."""

import sys
import time
from collections import defaultdict, deque
from dataclasses import dataclass
from typing import Any

MAX_UNREAD_LAPS = 4096
"""Older ones are dropped. A program that only predicts never asks for its laps."""


@dataclass(frozen=True)
class _Mark:
    host_time: float
    event: Any = None
    """A CUDA event, which is stamped when the GPU has done all that was queued before it."""

    @classmethod
    def now(cls) -> "_Mark":
        if (gpu := cuda()) is None:
            return cls(time.perf_counter())
        event = gpu.Event(enable_timing=True)
        event.record()
        return cls(time.perf_counter(), event)

    def seconds_since(self, earlier: "_Mark") -> float:
        if self.event is None or earlier.event is None:
            return self.host_time - earlier.host_time
        self.event.synchronize()
        return earlier.event.elapsed_time(self.event) / 1000


_unread: deque[tuple[str, _Mark, _Mark]] = deque(maxlen=MAX_UNREAD_LAPS)
_last = _Mark(time.perf_counter())


def cuda() -> Any:
    """torch's module, if this process has used a GPU."""
    module = getattr(sys.modules.get("torch"), "cuda", None)
    return module if module and module.is_initialized() else None


def lap(name: str) -> None:
    """Charge the time since the last lap to `name`."""
    global _last
    start, _last = _last, _Mark.now()
    _unread.append((name, start, _last))


def restart() -> dict[str, float]:
    """The seconds under each name since the last restart. It waits for the GPU to reach the last lap."""
    global _last
    totals: dict[str, float] = defaultdict(float)
    while _unread:
        name, start, end = _unread.pop()
        totals[name] += end.seconds_since(start)
    _last = _Mark.now()
    return dict(totals)
