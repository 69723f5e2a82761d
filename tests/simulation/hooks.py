"""The private parts of torch that must be changed before it accepts CUDA tensors with no driver."""

import ctypes
import sys
from importlib import import_module
from pathlib import Path

import torch
from torch import nn

from simulation.tensors import CudaTensor

TORCH_VERSION = "2.14"
GET_CUDA_HOOKS = "_ZN2at6detail12getCUDAHooksEv"
"""This is the symbol of `at::detail::getCUDAHooks()`."""
HAS_PRIMARY_CONTEXT_SLOT = 4
VTABLE_SLOTS = 80
"""It is more than the class has."""


def why_unsupported() -> str | None:
    if sys.platform != "linux" or torch.version.cuda is None or not torch.__version__.startswith(f"{TORCH_VERSION}."):
        return f"the simulated device needs a CUDA build of torch {TORCH_VERSION} on Linux, not {torch.__version__}"
    return None


def install() -> None:
    torch._C._ensureCUDADeviceGuardSet()  # With no GPU, this installs a device guard that does nothing.
    torch._C._set_only_lift_cpu_tensors(True)  # `torch.tensor(..., device="cuda")` then uploads through an operator.
    torch.autograd.set_multithreading_enabled(False)  # Autograd has no worker thread for a GPU that it did not find.
    _pretend_to_have_a_context()
    _let_modules_move()
    torch.optim.Optimizer._accelerator_graph_capture_health_check = lambda optimizer: None
    for module in ("torch.optim.optimizer", "torch.utils._foreach_utils"):
        import_module(module)._foreach_supported_types.append(CudaTensor)


def _pretend_to_have_a_context() -> None:
    """Before a backward pass, C++ code calls the virtual `hasPrimaryContext`, which fails without a driver.

    Python can't override it, so the object gets a copy of its virtual table with that one entry replaced.
    """
    library = ctypes.CDLL(str(Path(torch.__file__).parent / "lib" / "libtorch_cpu.so"))
    get_hooks = library[GET_CUDA_HOOKS]
    get_hooks.restype = ctypes.c_void_p
    table_pointer = ctypes.c_void_p.from_address(get_hooks())
    table_type = ctypes.c_void_p * VTABLE_SLOTS
    table = table_type.from_buffer_copy(table_type.from_address(table_pointer.value))
    answer = ctypes.CFUNCTYPE(ctypes.c_bool)(lambda: True)
    table[HAS_PRIMARY_CONTEXT_SLOT] = ctypes.cast(answer, ctypes.c_void_p)
    table_pointer.value = ctypes.addressof(table)
    for needed_until_exit in (table, answer):
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(needed_until_exit))


def _let_modules_move() -> None:
    """`Module.to` assigns to each parameter's `data`, which can't turn a plain tensor into a CudaTensor or back."""
    torch_apply = nn.Module._apply

    def apply(module, function, recurse=True):
        for parameter in module.parameters(recurse=False):
            with torch.no_grad():
                moved = function(parameter)
            if isinstance(moved, CudaTensor) != isinstance(parameter, CudaTensor):
                torch.utils.swap_tensors(parameter, nn.Parameter(moved, parameter.requires_grad))
            elif moved is not parameter:
                parameter.data = moved
        return torch_apply(module, function, recurse)

    nn.Module._apply = apply
