"""The device itself. It sees every operator below autograd and autocast, where a GPU would get a kernel."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from simulation import rules, triton_route
from simulation.backend import Backend, Observer
from simulation.calls import Call, Operator, describe
from simulation.memory import Memory
from simulation.recording import Recording, Scratch
from simulation.tensors import CPU, CUDA, CudaTensor, as_cuda, as_plain, convert, spoil, tensors_in

ASK_DEVICE = torch.ops.prim.device.default


class Device(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.backend = Backend()
        self.observer = Observer()
        self.memory = Memory()
        self.generator = torch.Generator()
        self.recording: Recording | None = None
        """It is set during a capture."""
        self.graph_captures = 0
        self.graph_replays = 0
        self.triton_ops = 0
        self.waits = 0
        self._downloads: list[tuple[Tensor, Tensor]] = []

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Nothing is compiled here, and torch's guard against Dynamo would slow every operator."""
        return False

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function is ASK_DEVICE:
            return CUDA
        kwargs = kwargs or {}
        if kwargs.get("pin_memory"):
            kwargs = kwargs | {"pin_memory": False}
        from_device = CudaTensor in types
        target = kwargs.get("device")
        to_device = from_device if target is None else target.type == "cuda"
        if from_device or to_device:
            with torch._C._DisableAutocast():
                return self._dispatch(describe(function), args, kwargs, to_device)
        if function.namespace == "c10d" and tensors_in(args) and "barrier" not in function.name():
            raise RuntimeError(f"{function}: No backend type associated with device type cpu. NCCL needs CUDA tensors.")
        return function(*args, **kwargs)

    def wait(self, cause: str, kind: str = rules.READ, copied_bytes: int = 0) -> None:
        """The host waits until the device has done all that it was given."""
        self.forbid_in_capture(cause)
        self.catch_up()
        self.observer.waited(kind, copied_bytes)

    def catch_up(self) -> None:
        """Let the host see the events and the non-blocking copies that were in the stream."""
        self.waits += 1
        while self._downloads:
            destination, values = self._downloads.pop()
            destination.untyped_storage().copy_(values.untyped_storage())

    def forbid_in_capture(self, cause: str) -> None:
        if self.recording is not None:
            self.recording.failed = True
            raise RuntimeError(f"CUDA error: operation not permitted when stream is capturing: {cause}")

    def replay(self, recording: Recording) -> None:
        self.forbid_in_capture("the replay of a graph")
        recording.check_buffers()
        scratch: Scratch = {}
        with _disable_current_modes(), torch.no_grad(), torch._C._DisableAutocast():
            for step in recording.steps:
                results = tensors_in([self._compute(step.call(scratch))])
                for place, result in zip(step.results, results, strict=False):
                    place.tensor(scratch).copy_(result)
            recording.spoil_later_outputs()
        self.graph_replays += 1
        self.observer.replayed(recording.notes)

    def _dispatch(self, operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any], to_device: bool) -> Any:
        if not operator.runs_on_cuda:
            raise NotImplementedError(f"Could not run {operator.function} with arguments from the 'CUDA' backend")
        originals: dict[int, Tensor] = {}
        inputs: list[Tensor] = []
        on_host: list[Tensor] = []

        def unwrap(tensor: Tensor) -> Tensor:
            if isinstance(tensor, CudaTensor):
                plain = as_plain(tensor)
            else:
                plain = tensor
                on_host.append(tensor)
            originals[id(plain)] = tensor
            inputs.append(plain)
            return plain

        def wrap(plain: Tensor) -> Tensor:
            original = originals.get(id(plain))
            if original is None:
                return as_cuda(plain) if to_device else plain
            if original is not plain and _has_moved(original, plain):
                self.memory.track(plain.untyped_storage())
                original.data = as_cuda(plain)
            return original

        call = Call(operator, convert(args, unwrap), convert(kwargs, unwrap), inputs, to_device)
        if "device" in kwargs:
            call.kwargs["device"] = CPU
        if on_host:
            rules.check_devices(operator, args, on_host)
        if operator.is_view:
            return convert(operator.function(*call.args, **call.kwargs), wrap)
        if triton_route.is_taken(operator, args, kwargs):
            self.triton_ops += 1
            triton_route.require_compiler(operator)
        wait = rules.wait_of(operator, args, kwargs, on_host, to_device)
        if self.recording is None:
            return convert(self._launch(call, wait, on_host), wrap)
        if wait or operator.is_collective:
            self.forbid_in_capture(f"{operator.name}, which is a host {wait or 'collective'}")
        return convert(self._capture(call, on_host), wrap)

    def _launch(self, call: Call, wait: str | None, on_host: Sequence[Tensor]) -> Any:
        result = self._compute(call)
        if call.to_device and not call.operator.mutates and not call.operator.is_collective:
            for tensor in tensors_in([result]):
                self.memory.track(tensor.untyped_storage())
        if wait:
            copied = on_host if call.to_device else [result]
            copied_bytes = sum(tensor.nbytes for tensor in copied)
            if call.kwargs.get("non_blocking"):
                self.observer.waited(wait, copied_bytes)
            else:
                self.wait(call.operator.name, wait, copied_bytes)
        if not call.to_device and call.kwargs.get("non_blocking"):
            # The copy is only queued, so its numbers are not there until the host has waited.
            self._downloads.append((result, result.clone()))
            spoil(result.untyped_storage())
        if not (wait and call.operator.name in rules.COPIES):
            self.observer.ran(call, result)
        return result

    def _capture(self, call: Call, scalars: Sequence[Tensor]) -> Any:
        result = self.backend.allocate_results(call)
        if not call.operator.mutates:
            for tensor in tensors_in([result]):
                self.memory.track(tensor.untyped_storage(), self.recording.pool)
        self.recording.add(call, result, scalars)
        self.recording.notes.append(self.observer.captured(call, result))
        return result

    def _compute(self, call: Call) -> Any:
        if not call.operator.is_random:
            return self.backend.run(call)
        # The device has its own random stream. Not every operator takes a generator, so the host's is borrowed.
        host_state = torch.get_rng_state()
        torch.set_rng_state(self.generator.get_state())
        try:
            return self.backend.run(call)
        finally:
            self.generator.set_state(torch.get_rng_state())
            torch.set_rng_state(host_state)


def _has_moved(original: Tensor, plain: Tensor) -> bool:
    """Say whether an in-place operator has changed a tensor's shape, strides or storage."""
    return (
        original.size() != plain.size()
        or original.stride() != plain.stride()
        or original.storage_offset() != plain.storage_offset()
        or original.untyped_storage() is not plain.untyped_storage()
    )


DEVICE = Device()
CudaTensor.dispatch = DEVICE.__torch_dispatch__
