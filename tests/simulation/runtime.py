"""The parts of torch's public interface that would ask the driver."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch

from simulation import graphs, streams
from simulation.device import DEVICE
from simulation.tensors import CudaTensor

NAME = "Simulated H100"
_TorchGenerator = torch.Generator


def install() -> None:
    for part in (_card(), _memory(), _randomness(), _scheduling()):
        for name, replacement in part.items():
            setattr(torch.cuda, name, replacement)
    torch.Generator = Generator
    torch.Tensor.pin_memory = lambda tensor, device=None: tensor.clone()
    CudaTensor.record_stream = _constant(None)
    torch.compile = refuse_to_compile


def refuse_to_compile(model: Callable[..., Any] | None = None, **options: Any) -> Callable[..., Any]:
    """The real one is lazy too: it fails at the first call of what it returns."""

    def compiled(*args: Any, **kwargs: Any) -> None:
        raise RuntimeError("torch.compile does not work on the simulated device, which runs no Triton kernels")

    return refuse_to_compile if model is None else compiled


class _GeneratorType(type):
    def __call__(cls, device="cpu"):
        return _TorchGenerator()

    def __instancecheck__(cls, instance):
        return isinstance(instance, _TorchGenerator)


class Generator(metaclass=_GeneratorType):
    """Whatever device is asked for, the generator is one for the CPU, where the numbers are drawn."""


def _constant(value: Any) -> Callable[..., Any]:
    return lambda *args, **kwargs: value


def _card() -> dict[str, Any]:
    def properties(device=None):
        total = DEVICE.memory.total
        return SimpleNamespace(name=NAME, major=9, minor=0, multi_processor_count=132, total_memory=total)

    return {
        "is_available": _constant(True),
        "is_initialized": _constant(True),
        "is_bf16_supported": _constant(True),
        "init": _constant(None),
        "device_count": _constant(1),
        "current_device": _constant(0),
        "set_device": _constant(None),
        "get_device_name": _constant(NAME),
        "get_device_capability": _constant((9, 0)),
        "get_device_properties": properties,
        "_initialized": True,
        "_lazy_init": _constant(None),
        "_exchange_device": _constant(0),
        "_maybe_exchange_device": _constant(0),
    }


def _memory() -> dict[str, Any]:
    memory = DEVICE.memory

    def set_fraction(fraction, device=None):
        if not 0 <= fraction <= 1:
            raise ValueError(f"Invalid fraction value: {fraction}. Allowed range: 0~1")
        memory.fraction = fraction

    return {
        "memory_allocated": lambda device=None: memory.allocated,
        "memory_reserved": lambda device=None: memory.reserved,
        "max_memory_allocated": lambda device=None: memory.peak_allocated,
        "max_memory_reserved": lambda device=None: memory.peak_reserved,
        "reset_peak_memory_stats": lambda device=None: memory.reset_peaks(),
        "mem_get_info": lambda device=None: (memory.total - memory.reserved, memory.total),
        "get_per_process_memory_fraction": lambda device=None: memory.fraction,
        "set_per_process_memory_fraction": set_fraction,
        "empty_cache": _constant(None),
    }


def _randomness() -> dict[str, Any]:
    generator = DEVICE.generator
    return {
        "default_generators": (generator,),
        "manual_seed": generator.manual_seed,
        "manual_seed_all": generator.manual_seed,
        "initial_seed": generator.initial_seed,
        "get_rng_state": lambda device="cuda": generator.get_state(),
        "set_rng_state": lambda state, device="cuda": generator.set_state(state),
    }


def _scheduling() -> dict[str, Any]:
    return {
        "synchronize": lambda device=None: DEVICE.wait("torch.cuda.synchronize"),
        "Stream": streams.Stream,
        "Event": streams.Event,
        "stream": streams.stream,
        "current_stream": streams.current_stream,
        "default_stream": streams.default_stream,
        "CUDAGraph": graphs.CUDAGraph,
        "graph": graphs.graph,
        "graph_pool_handle": graphs.graph_pool_handle,
        "is_current_stream_capturing": lambda: DEVICE.recording is not None,
    }
