"""Streams and events. All work runs at once and in order, so a missing `wait_stream` goes unnoticed."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from simulation.device import DEVICE
from simulation.tensors import CUDA


class Stream:
    device = CUDA

    def __init__(self, device=None, priority=0) -> None:
        pass

    def __enter__(self) -> "Stream":
        _entered.append(self)
        return self

    def __exit__(self, *error) -> None:
        _entered.pop()

    def wait_stream(self, other: "Stream") -> None:
        pass

    def wait_event(self, event: "Event") -> None:
        pass

    def record_event(self, event: "Event | None" = None) -> "Event":
        event = event or Event()
        event.record(self)
        return event

    def synchronize(self) -> None:
        DEVICE.wait("Stream.synchronize")


class Event:
    """It takes its time from the host's clock."""

    def __init__(self, enable_timing=False, blocking=False, interprocess=False) -> None:
        self._timed = enable_timing
        self._seconds: float | None = None
        self._waits_before = -1

    def record(self, stream: Stream | None = None) -> None:
        if DEVICE.recording is not None:
            self._seconds = None  # An event in a capture only orders the graph's work, and never gets a time.
            return
        self._seconds = time.perf_counter()
        self._waits_before = DEVICE.waits
        DEVICE.observer.recorded_event()

    def wait(self, stream: Stream | None = None) -> None:
        pass

    def query(self) -> bool:
        DEVICE.forbid_in_capture("Event.query")
        DEVICE.catch_up()
        return True

    def synchronize(self) -> None:
        DEVICE.wait("Event.synchronize")

    def elapsed_time(self, end: "Event") -> float:
        for event in (self, end):
            if not event._timed or event._seconds is None:
                raise RuntimeError("Both events must be created with enable_timing=True, and recorded.")
            if event._waits_before == DEVICE.waits:
                raise RuntimeError("Both events must be completed before calculating elapsed time.")
        return 1000 * (end._seconds - self._seconds)


_entered = [Stream()]


def current_stream(device=None) -> Stream:
    return _entered[-1]


def default_stream(device=None) -> Stream:
    return _entered[0]


@contextmanager
def stream(chosen: Stream | None) -> Iterator[None]:
    with chosen or current_stream():
        yield
