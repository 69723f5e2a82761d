"""Where the time inside a worker's call goes."""

import sys
import time
from collections import defaultdict
from typing import Any

_laps: dict[str, float] = defaultdict(float)
_last = time.perf_counter()


def cuda() -> Any:
    """torch's module, if this process has used a GPU."""
    module = getattr(sys.modules.get("torch"), "cuda", None)
    return module if module and module.is_initialized() else None


def lap(name: str) -> None:
    """Charge the time since the last lap to `name`, once the GPU has done what it was given."""
    global _last
    if gpu := cuda():
        gpu.synchronize()
    _laps[name] += (now := time.perf_counter()) - _last
    _last = now


def restart() -> dict[str, float]:
    """The laps since the last restart."""
    global _last
    laps, _last = dict(_laps), time.perf_counter()
    _laps.clear()
    return laps
