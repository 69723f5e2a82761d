"""The interface of CUDA graphs."""

import itertools
import weakref
from collections.abc import Iterator
from contextlib import contextmanager

from torch.utils._python_dispatch import _disable_current_modes

from simulation import streams
from simulation.device import DEVICE
from simulation.memory import Pool
from simulation.recording import Recording

Handle = tuple[int, int]
_numbers = itertools.count(1)
_pools: weakref.WeakValueDictionary[Handle, Pool] = weakref.WeakValueDictionary()


def graph_pool_handle() -> Handle:
    return (0, next(_numbers))


class CUDAGraph:
    def __init__(self, keep_graph: bool = False) -> None:
        self._recording: Recording | None = None
        self._handle: Handle | None = None

    def capture_begin(self, pool: Handle | None = None, capture_error_mode: str = "global") -> None:
        DEVICE.forbid_in_capture("another capture")
        if capture_error_mode not in ("global", "thread_local", "relaxed"):
            raise RuntimeError(f"Unknown capture error mode: {capture_error_mode}")
        if self._recording is not None:
            raise RuntimeError("This CUDAGraph instance already owns a captured graph.")
        if streams.current_stream() is streams.default_stream():
            raise RuntimeError("CUDA graphs must be captured on a non-default stream.")
        self._handle = pool or graph_pool_handle()
        DEVICE.recording = Recording(_pools.setdefault(self._handle, Pool(DEVICE.memory)))

    def capture_end(self) -> None:
        recording = DEVICE.recording
        DEVICE.recording = None
        with _disable_current_modes():
            recording.finish()
        if recording.failed:
            raise RuntimeError("CUDA error: operation failed due to a previous error during capture")
        self._recording = recording
        DEVICE.graph_captures += 1

    def replay(self) -> None:
        if self._recording is None:
            raise RuntimeError("Called CUDAGraph::replay without a preceding successful capture.")
        DEVICE.replay(self._recording)

    def reset(self) -> None:
        self._recording = None

    def pool(self) -> Handle | None:
        return self._handle


@contextmanager
def graph(
    cuda_graph: CUDAGraph,
    pool: Handle | None = None,
    stream: streams.Stream | None = None,
    capture_error_mode: str = "global",
) -> Iterator[None]:
    """As in torch, the end of a failed capture raises an error of its own, whose context is the first one."""
    DEVICE.wait("torch.cuda.graph")
    with stream or streams.Stream():
        cuda_graph.capture_begin(pool, capture_error_mode)
        try:
            yield
        finally:
            cuda_graph.capture_end()
