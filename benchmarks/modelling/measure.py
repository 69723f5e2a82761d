"""Run one case on hollow tensors, and count its steady state."""

import gc
import sys
from dataclasses import dataclass
from importlib import import_module
from typing import Any

import simulation
import torch
from simulation.device import Device
from simulation.memory import GIB

from contour_rl.data import stopwatch
from contour_rl.policy.model import Policy
from modelling.cases import CASES
from modelling.hollow import HollowBackend
from modelling.timeline import Stage, Timeline


@dataclass(frozen=True)
class Measurement:
    stages: dict[str, Stage]
    total: Stage
    """Its peak memory covers the warm-up too."""
    graph_captures: int
    graph_replays: int


def prepare_process() -> None:
    """Install the device and import the learner once, so that the processes forked from this one need not."""
    simulation.install()
    import_module("contour_rl.cluster.member")


def measure(name: str, trust_graphs: bool) -> Measurement:
    """This changes the device and the product for good, so each case needs a process of its own."""
    case = CASES[name]
    device = simulation.install()
    device.backend = HollowBackend()
    device.memory.total = int(case.card_gib * GIB)
    _build_policies_on_the_device()
    _report_laps(device)
    work = case.build(case)
    gc.collect()
    device.memory.reset_peaks()

    warm_up = device.observer = Timeline(device.memory, trust_graphs)
    work(case.samples("warm-up"))
    torch.cuda.synchronize()
    warm_up.lap("other")
    stopwatch.restart()

    samples = case.samples("train")
    device.graph_captures = device.graph_replays = 0
    timeline = device.observer = Timeline(device.memory, trust_graphs)
    work(samples)
    torch.cuda.synchronize()
    timeline.lap("other")

    total = Stage(peak_bytes=max(stage.peak_bytes for stage in warm_up.stages.values()))
    for stage in timeline.stages.values():
        total.add(stage)
    return Measurement(dict(timeline.stages), total, device.graph_captures, device.graph_replays)


def _build_policies_on_the_device() -> None:
    """The product builds a policy on the host and then moves it, which would need real memory for every weight."""
    build = Policy.__init__

    def build_on_the_device(*args: Any, **kwargs: Any) -> None:
        with torch.device("cuda", 0):
            build(*args, **kwargs)

    Policy.__init__ = build_on_the_device


def _report_laps(device: Device) -> None:
    """The product's own `lap` still runs, so it is charged for whatever it asks of the device."""
    product_lap = stopwatch.lap

    def lap(name: str) -> None:
        product_lap(name)
        if isinstance(device.observer, Timeline):
            device.observer.lap(name)

    for name, module in list(sys.modules.items()):
        if name.startswith("contour_rl.") and vars(module).get("lap") is product_lap:
            module.lap = lap
