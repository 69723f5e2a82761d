"""What is built inside each worker. Imports wait until then, so that a driver with Ray need not load torch."""

from __future__ import annotations

import os
from pathlib import Path
from typing import TYPE_CHECKING

from contour_rl.cluster.config import RunConfig, SftRun, TrainRun
from contour_rl.reward.code import Code
from contour_rl.reward.config import keep_torch_from_pot

if TYPE_CHECKING:
    from contour_rl.cluster.member import Member
    from contour_rl.cluster.scorer import Scorer
    from contour_rl.evaluation.worker import Evaluator
    from contour_rl.learner.grpo import Grpo
    from contour_rl.learner.rules import Rule
    from contour_rl.policy.model import Policy
    from contour_rl.rollout.worker import RolloutWorker


def learner(
    config: SftRun | TrainRun, model: str, rank: int, world: int, rendezvous: str, rule: Code | None = None
) -> Member:
    policy = load(config, model)
    os.environ.setdefault("DS_ACCELERATOR", policy.device.type)  # DeepSpeed reads it at import, and warns otherwise.
    from contour_rl.cluster.colocated import ColocatedMember
    from contour_rl.cluster.member import Member
    from contour_rl.learner.engine import join
    from contour_rl.learner.rules import BUILT_IN
    from contour_rl.policy.acceleration import accelerate
    from contour_rl.rollout.engines import TorchEngine
    from contour_rl.rollout.worker import RolloutWorker
    from contour_rl.sft.objective import Supervised
    from contour_rl.sft.ssvg import Ssvg

    join(rank, world, rendezvous, policy.device)
    if isinstance(config, SftRun):
        objective = Ssvg if config.head == "ssvg" else Supervised
        member = Member(objective(policy, config.sft, config.stage, config.seed), config.learner, config.steps)
    else:
        advantage = rule.load() if rule and rule.where else BUILT_IN[config.grpo.advantage]
        rollouts = RolloutWorker(policy, TorchEngine(policy, config.rollout), config.rollout, config.seed)
        member = ColocatedMember(grpo(config, policy, advantage), config.learner, config.steps, rollouts)
    # Only now, so that the learner has measured its memory on eager code, which it may have to fall back on.
    accelerate(policy, cuda_graphs=config.cuda_graphs, compile=config.compile)
    return member


def grpo(config: TrainRun, policy: Policy, rule: Rule) -> Grpo:
    from contour_rl.learner.grpo import Grpo

    rollout, held = config.rollout, [name for name, rate in config.learner.peaks.items() if not rate]
    return Grpo(policy, config.grpo, rollout.temperature, rollout.action_noise, config.seed, rule, held)


def rollout_worker(config: TrainRun, model: str, engine: str, scratch: Path) -> RolloutWorker:
    from contour_rl.policy.acceleration import accelerate
    from contour_rl.rollout.engines import start_engine
    from contour_rl.rollout.worker import RolloutWorker

    policy = load(config, model)
    policy.add_adapter(config.seed)
    accelerate(policy, cuda_graphs=config.cuda_graphs, compile=config.compile)
    return RolloutWorker(policy, start_engine(engine, policy, config.rollout, scratch), config.rollout, config.seed)


def reward_worker(config: TrainRun, verifier: str | None) -> Scorer:
    keep_torch_from_pot()
    from contour_rl.cluster.scorer import Scorer

    return Scorer(config.scoring.model_copy(update={"verifier": verifier}), config.grpo.estimator)


def evaluator(model: str) -> Evaluator:
    from contour_rl.evaluation.worker import Evaluator
    from contour_rl.policy.checkpoint import load_for_inference

    return Evaluator(load_for_inference(model))


def load(config: RunConfig, model: str) -> Policy:
    from contour_rl.policy.checkpoint import load_policy
    from contour_rl.policy.device import compute_dtype, default_device, limit_memory
    from contour_rl.policy.manifest import read_config

    device = default_device()
    limit_memory(device, config.cluster.gpu_memory_gb)
    dtype = compute_dtype(config.precision, device, read_config(model))
    if isinstance(config, SftRun):
        whole = config.sft.tune == "all"
        return load_policy(
            model, device, dtype, seed=config.seed, sizes=config.architecture, head=config.head, exact_base=whole
        )
    return load_policy(model, device, dtype)
