"""The DeepSpeed engine: ZeRO-2 over fp32 weights, with a rate and a clipping norm for each branch."""

import logging
import os
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import deepspeed
import torch
import torch.distributed as dist
from deepspeed import utils as zero
from torch import Tensor, nn

from contour_rl.learner.config import LearnerConfig
from contour_rl.learner.muon import orthogonalised
from contour_rl.policy.device import join_process_group

BETAS = (0.9, 0.95)
MOMENTS = ("exp_avg", "exp_avg_sq")
BUCKET = 20_000_000
"""The most numbers that ZeRO reduces at once. Its own default takes 2 GB a step."""


def join(rank: int, world: int, rendezvous: str, device: torch.device) -> None:
    """Meet the other ranks, and ready DeepSpeed."""
    os.environ["LOCAL_RANK"] = "0"  # DeepSpeed takes this for the number of its GPU, and a rank is shown only its own.
    warnings.filterwarnings("ignore", ".*all_gather_into_tensor", FutureWarning)  # From DeepSpeed's own calls.
    deepspeed.utils.logger.setLevel(logging.ERROR)
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # It would be compiled at every start.
    join_process_group(device, rank, world, rendezvous)
    deepspeed.init_distributed(dist.get_backend(), auto_mpi_discovery=False, verbose=False)


class Engine:
    def __init__(self, model: nn.Module, branches: Mapping[str, list[nn.Parameter]], config: LearnerConfig) -> None:
        """Train the parameters of `branches` and freeze the rest of `model`. The ranks must have joined."""
        trained = {id(parameter) for branch in branches.values() for parameter in branch}
        self.parameters = {name: p for name, p in model.named_parameters() if id(p) in trained}
        for parameter in model.parameters():
            parameter.requires_grad_(id(parameter) in trained)
        self._max_norm = config.max_grad_norm
        self._norms: dict[str, float] = {}
        matrices = {
            id(p) for name, p in self.parameters.items() if config.muon and p.dim() >= 2 and "embed" not in name
        }
        self._muon_matrices = {name: [p for p in branch if id(p) in matrices] for name, branch in branches.items()}
        groups = [{"name": name, "params": branch} for name, branch in branches.items()]
        self._adam = torch.optim.AdamW(groups, lr=0, betas=BETAS, weight_decay=config.weight_decay, fused=True)
        self._adam.register_step_pre_hook(self._clip)
        bucket = min(BUCKET, sum(parameter.numel() for parameter in self.parameters.values()))
        # DeepSpeed is shown only what trains. It would cast the bf16 base to fp32, and broadcast it.
        self._engine, *_ = deepspeed.initialize(
            model=nn.ParameterList(self.parameters.values()),
            optimizer=self._adam,
            dist_init_required=False,
            config={
                "train_micro_batch_size_per_gpu": 1,
                "gradient_accumulation_steps": 1,
                "gradient_clipping": 0,  # Its own is joint.
                "zero_optimization": {"stage": 2, "reduce_bucket_size": bucket},
            },
        )
        # Without this, DeepSpeed links only the first branch's moments, and they can't be saved.
        for group in self._adam.param_groups:
            (shard,) = group["params"]
            moments = {moment: torch.zeros_like(shard) for moment in MOMENTS}
            self._adam.state[shard] = {"step": shard.new_zeros(()), **moments}

    @contextmanager
    def accumulate(self) -> Iterator[Callable[[Tensor], None]]:
        """Yield the backward function for one step. The gradient is the sum over all ranks of all its losses.

        Ranks may call it different numbers of times, or never. Every parameter gets a zero gradient first, since
        ZeRO hangs or crashes if one rank has a gradient that another lacks.
        """

        def backward(loss: Tensor) -> None:
            if loss.requires_grad:
                self._engine.backward(loss * dist.get_world_size())

        with self._engine.coalesce_grad_reduction():
            backward(0 * torch.stack([parameter.sum() for parameter in self.parameters.values()]).sum())
            yield backward

    def step(self, rates: Mapping[str, float]) -> dict[str, float] | None:
        """Update the weights, and give each branch's gradient norm before clipping.

        If the gradient is not finite on any rank, nothing changes on any, and there are no norms.
        """
        for group in self._adam.param_groups:
            group["lr"] = rates[group["name"]]
        self._norms = {}
        with orthogonalised(self._muon_matrices, rates):
            self._engine.step()
        return None if self._engine.optimizer.overflow else self._norms

    def state(self) -> dict[str, Tensor]:
        """Whole weights and moments, which load at any number of ranks. Every rank must call this."""
        state = {f"weight/{name}": parameter.detach() for name, parameter in self.parameters.items()}
        state["adam_steps"] = next(iter(self._adam.state.values()))["step"]
        for name, parameter in self.parameters.items():
            for moment in MOMENTS:
                state[f"{moment}/{name}"] = zero.safe_get_full_optimizer_state(parameter, moment)
        return state

    def restore(self, state: Mapping[str, Tensor]) -> None:
        with self.accumulate():  # DeepSpeed finds Adam's state only in its first step.
            pass
        self.step({group["name"]: 0.0 for group in self._adam.param_groups})
        for name, parameter in self.parameters.items():
            parameter.data.copy_(state[f"weight/{name}"])
            zero.safe_set_full_fp32_param(parameter, parameter.data)
            for moment in MOMENTS:
                zero.safe_set_full_optimizer_state(parameter, state[f"{moment}/{name}"], moment)
        for shard in self._adam.state.values():
            shard["step"].copy_(state["adam_steps"])

    def _clip(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        """DeepSpeed steps one branch at a time, and this rank holds one shard of its gradient."""
        (group,) = optimizer.param_groups
        gradient = group["params"][0].grad
        squared = gradient.square().sum()
        dist.all_reduce(squared)
        self._norms[group["name"]] = norm = squared.sqrt().item()
        gradient.mul_(min(1, self._max_norm / (norm + 1e-6)))
