"""The DeepSpeed engine: ZeRO-2 over fp32 weights, with a rate and a clipping norm for each branch."""

import logging
import os
import warnings
from collections.abc import Mapping
from typing import Any

import deepspeed
import torch
import torch.distributed as dist
from deepspeed import utils as zero
from torch import Tensor, nn

from contour_rl.learner.config import LearnerConfig
from contour_rl.learner.flat import FlatParameters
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
    """DeepSpeed is shown one flat parameter for each branch, and gets its whole gradient once a step.

    So its work does not grow with the number of tensors, and ranks may differ in their numbers of backward passes and
    in which parameters those reach. ZeRO would hang or crash on either.
    """

    def __init__(self, model: nn.Module, branches: Mapping[str, list[nn.Parameter]], config: LearnerConfig) -> None:
        """Train the parameters of `branches` and freeze the rest of `model`. The ranks must have joined."""
        names = {id(parameter): name for name, parameter in model.named_parameters()}
        self._branches = {
            branch: FlatParameters({names[id(parameter)]: parameter for parameter in parameters})
            for branch, parameters in branches.items()
        }
        model.requires_grad_(False)
        for parameters in branches.values():
            for parameter in parameters:
                parameter.requires_grad_(True)
        self._max_norm = config.max_grad_norm
        self._norms: dict[str, Tensor] = {}
        self._muon_matrices = {
            branch: [p for name, p in flat.parameters.items() if config.muon and p.dim() >= 2 and "embed" not in name]
            for branch, flat in self._branches.items()
        }
        groups = [{"name": branch, "params": [flat.weights]} for branch, flat in self._branches.items()]
        self._adam = torch.optim.AdamW(groups, lr=0, betas=BETAS, weight_decay=config.weight_decay, fused=True)
        self._adam.register_step_pre_hook(self._clip)
        bucket = min(BUCKET, sum(len(flat.weights) for flat in self._branches.values()))
        self._engine, *_ = deepspeed.initialize(
            model=nn.ParameterList(flat.weights for flat in self._branches.values()),
            optimizer=self._adam,
            dist_init_required=False,
            config={
                "train_micro_batch_size_per_gpu": 1,
                "gradient_accumulation_steps": 1,
                "gradient_clipping": 0,  # Its own is joint.
                "zero_optimization": {"stage": 2, "reduce_bucket_size": bucket},
            },
        )
        for flat in self._branches.values():
            flat.bind()  # DeepSpeed has moved the weights into a buffer of its own.
        # Without this, DeepSpeed links only the first branch's moments, and they can't be saved.
        for group in self._adam.param_groups:
            (shard,) = group["params"]
            moments = {moment: torch.zeros_like(shard) for moment in MOMENTS}
            self._adam.state[shard] = {"step": shard.new_zeros(()), **moments}

    def backward(self, loss: Tensor) -> None:
        """Add a loss's gradient to this rank's share of the step. It involves no other rank."""
        if not loss.requires_grad:
            return
        parameters = [parameter for flat in self._branches.values() for parameter in flat.parameters.values()]
        gradients = iter(torch.autograd.grad(loss, parameters, allow_unused=True))
        for flat in self._branches.values():
            flat.accumulate([next(gradients) for _ in flat.parameters])

    def zero_grad(self) -> None:
        for flat in self._branches.values():
            flat.gradient.zero_()

    def step(self, rates: Mapping[str, float]) -> dict[str, float] | None:
        """Update the weights by the sum of all ranks' gradients, and give each branch's norm before clipping.

        If the gradient is not finite on any rank, nothing changes on any, and there are no norms.
        """
        # This loss has the accumulated gradient. DeepSpeed takes the mean over the ranks, and we want the sum.
        loss = sum((flat.weights * flat.gradient).sum() for flat in self._branches.values())
        self._engine.backward(loss * dist.get_world_size())
        self.zero_grad()
        for group in self._adam.param_groups:
            group["lr"] = rates[group["name"]]
        self._norms = {}
        with orthogonalised(self._muon_matrices, rates):
            self._engine.step()
        for branch, flat in self._branches.items():
            if self._muon_matrices[branch]:
                zero.safe_set_full_fp32_param(flat.weights, flat.weights.data)
        if self._engine.optimizer.overflow:
            return None
        return dict(zip(self._norms, torch.stack(list(self._norms.values())).tolist(), strict=True))

    def state(self) -> dict[str, Tensor]:
        """Whole weights and moments by parameter, which load at any number of ranks. Every rank must call this."""
        state = {"adam_steps": next(iter(self._adam.state.values()))["step"]}
        for flat in self._branches.values():
            wholes = {moment: zero.safe_get_full_optimizer_state(flat.weights, moment) for moment in MOMENTS}
            for kind, whole in {"weight": flat.weights.detach(), **wholes}.items():
                state |= {f"{kind}/{name}": view for name, view in flat.split(whole).items()}
        return state

    def restore(self, state: Mapping[str, Tensor]) -> None:
        self.step(dict.fromkeys(self._branches, 0.0))  # DeepSpeed finds Adam's state only in its first step.
        for flat in self._branches.values():
            wholes = {
                kind: flat.join([state[f"{kind}/{name}"] for name in flat.parameters]) for kind in ("weight", *MOMENTS)
            }
            flat.weights.data.copy_(wholes["weight"])
            zero.safe_set_full_fp32_param(flat.weights, wholes["weight"])
            for moment in MOMENTS:
                zero.safe_set_full_optimizer_state(flat.weights, wholes[moment], moment)
        for shard in self._adam.state.values():
            shard["step"].copy_(state["adam_steps"])

    def _clip(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        """DeepSpeed steps one branch at a time, and this rank holds one shard of its gradient."""
        (group,) = optimizer.param_groups
        gradient = group["params"][0].grad
        squared = gradient.square().sum()
        dist.all_reduce(squared)
        self._norms[group["name"]] = norm = squared.sqrt()
        gradient.mul_((self._max_norm / (norm + 1e-6)).clamp(max=1))
