"""CUDA graphs. A graph records the kernels of one call and the addresses that they use, and launches them as one."""

import logging
import threading
from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from contour_rl.policy.comparison import one_line, require_close

MAX_GRAPHS = 64
"""Past this many shapes, the graph that has gone unused for longest is dropped."""
logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Captured:
    graph: torch.cuda.CUDAGraph
    inputs: Sequence[Tensor]
    output: Tensor


class CudaGraphs:
    """The graphs of one function, by the shapes of its inputs, and the buffers that they read and write."""

    lock = threading.Lock()
    """Whoever uses a graph or a buffer holds it. A program may predict from several threads, and torch allows one
    capture at a time in a process."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        """`dtype` is the precision that the function computes in."""
        self.device, self.dtype = device, dtype
        self.enabled = True
        self._captured: OrderedDict[tuple[torch.Size, ...], _Captured] = OrderedDict()
        self._buffers: dict[str, Tensor] = {}
        self._addresses: list[int] = []
        self._stream = torch.cuda.Stream(device)

    def buffer(self, name: str, size: int, dtype: torch.dtype) -> Tensor:
        """A flat tensor of at least `size` that keeps its address. Growing one drops the graphs that point to it."""
        if name not in self._buffers or len(self._buffers[name]) < size:
            self._captured.clear()
            self._buffers.pop(name, None)
            self._buffers[name] = torch.empty(size, dtype=dtype, device=self.device)
        return self._buffers[name]

    def follow(self, weights: Sequence[Tensor]) -> None:
        """Drop the graphs if any of these weights, which the function reads, has moved to another address."""
        addresses = [weight.data_ptr() for weight in weights]
        if addresses != self._addresses:
            self._captured.clear()
            self._addresses = addresses

    def release(self) -> None:
        """Free all graphs and buffers. They are made again when they are needed."""
        self._captured.clear()
        self._buffers.clear()

    def call(self, function: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
        """`function(*inputs)`. It may read only its inputs, these buffers and weights, and must be safe to repeat."""
        if not self.enabled:
            return function(*inputs)
        shapes = tuple(tensor.shape for tensor in inputs)
        if shapes not in self._captured:
            return self._call_and_capture(function, inputs, shapes)
        self._captured.move_to_end(shapes)
        captured = self._captured[shapes]
        for static, given in zip(captured.inputs, inputs, strict=True):
            static.copy_(given)
        captured.graph.replay()
        return captured.output.clone()  # The graphs share their memory, so the next replay overwrites it.

    def _call_and_capture(
        self, function: Callable[..., Tensor], inputs: Sequence[Tensor], shapes: tuple[torch.Size, ...]
    ) -> Tensor:
        expected = function(*inputs)  # It also loads and tunes the kernels, which can't be done during a capture.
        try:
            captured = self._capture(function, [tensor.clone() for tensor in inputs])
            captured.output.fill_(torch.nan)  # So that a graph which recorded nothing can't pass.
            captured.graph.replay()
            require_close([captured.output], [expected], self.dtype)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            logger.warning("Going on without CUDA graphs, because one failed its check: %s", one_line(error))
            self.enabled = False
            self._captured.clear()
            return function(*inputs)  # A wrong replay may have written to the buffers.
        self._captured[shapes] = captured
        if len(self._captured) > MAX_GRAPHS:
            self._captured.popitem(last=False)
        return expected

    def _capture(self, function: Callable[..., Tensor], inputs: Sequence[Tensor]) -> _Captured:
        if not self._captured:  # A pool ends with the last graph that used it.
            self._pool = torch.cuda.graph_pool_handle()
        graph = torch.cuda.CUDAGraph()
        # A capture that fails leaves its own stream current, so the second block puts ours back. NCCL's watchdog
        # thread calls CUDA at any time, which only the mode thread_local allows.
        with (
            torch.cuda.device(self.device),
            torch.cuda.stream(torch.cuda.current_stream()),
            torch.cuda.graph(graph, pool=self._pool, stream=self._stream, capture_error_mode="thread_local"),
        ):
            output = function(*inputs)
        return _Captured(graph=graph, inputs=inputs, output=output)
