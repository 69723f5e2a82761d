"""A simulated CUDA device, on which the product takes its GPU branches with no GPU.

Its tensors hold real numbers in host memory, and torch treats them as CUDA tensors. It reproduces CUDA's autocast, its
errors, graph capture and replay, and the size of the card. It does not reproduce the kernels' own rounding, work that
overlaps on several streams, NCCL or fragmentation. It serves one process, so runs need `cluster.address=none`.
It does not support `torch.inference_mode`, and only the thread that installed it can make tensors on it.

SIMULATED_GIB sets the size of the card. SIMULATED_REPORT names a file that gets `report()` as JSON at exit.
"""

import atexit
import json
import os
from functools import cache
from pathlib import Path

from simulation import attention, hooks, libraries, runtime
from simulation.device import DEVICE, Device
from simulation.hooks import why_unsupported

__all__ = ["install", "report", "why_unsupported"]


@cache
def install() -> Device:
    """Give this process the device. It can't be taken away again, so a test does this in a subprocess."""
    reason = why_unsupported()
    if reason:
        raise RuntimeError(reason)
    libraries.adapt()  # This comes first, because DeepSpeed would look for a driver if it saw a GPU at import.
    runtime.install()
    attention.install()
    hooks.install()
    DEVICE.__enter__()
    path = os.environ.get("SIMULATED_REPORT")
    if path:
        atexit.register(_write_report, Path(path).absolute())
    return DEVICE


def report() -> dict[str, int]:
    """Count what has happened so far. The peak is since `reset_peak_memory_stats`, and includes the graphs' pools."""
    return {
        "graph_captures": DEVICE.graph_captures,
        "graph_replays": DEVICE.graph_replays,
        "triton_ops": DEVICE.triton_ops,
        "peak_bytes": DEVICE.memory.peak_reserved,
    }


def _write_report(path: Path) -> None:
    path.write_text(json.dumps(report()))
