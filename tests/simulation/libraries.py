"""DeepSpeed and torch.distributed on the simulated device. Gloo stands in for NCCL."""

import os
from importlib import import_module

import torch.distributed as dist

from simulation.tensors import CUDA


def adapt() -> None:
    _adapt_deepspeed()
    _adapt_process_groups()


def _adapt_deepspeed() -> None:
    """Its CPU accelerator needs no driver. It is told to put its tensors on the device, and to leave them there."""
    os.environ["DS_ACCELERATOR"] = "cpu"
    accelerator = import_module("deepspeed.accelerator").get_accelerator()
    import_module("deepspeed.comm.torch")._needs_cpu_staging = lambda *args, **kwargs: False
    import_module("deepspeed.runtime.zero.muon.muon_optimizer")  # DeepSpeed would import it later, and see a GPU.
    accelerator.device_name = lambda device_index=None: "cuda" if device_index is None else f"cuda:{device_index}"
    accelerator.current_device = lambda: str(CUDA)
    accelerator.current_device_name = lambda: str(CUDA)


def _adapt_process_groups() -> None:
    torch_init = dist.init_process_group

    def init_process_group(backend=None, *args, device_id=None, **kwargs):
        return torch_init("gloo", *args, **kwargs)

    dist.init_process_group = init_process_group
    dist.distributed_c10d._get_object_coll_device = lambda group=None: "cuda"
