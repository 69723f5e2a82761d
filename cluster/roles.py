"""What is built inside each worker. Imports wait until then, so a driver with Ray never loads torch."""

from __future__ import annotations

import os
from pathlib import Path
from typing import TYPE_CHECKING

from contour_rl.cluster.config import RunConfig, SftRun, TrainRun
from contour_rl.reward.code import Code

if TYPE_CHECKING:
    from contour_rl.cluster.member import Member
    from contour_rl.cluster.scorer import Scorer
    from contour_rl.evaluation.worker import Evaluator
    from contour_rl.policy.model import Policy
    from contour_rl.rollout.worker import RolloutWorker


def learner(
    config: SftRun | TrainRun, model: str, rank: int, world: int, rendezvous: str, rule: Code | None = None
) -> Member:
    policy = _policy(config, model)
    os.environ.setdefault("DS_ACCELERATOR", policy.device.type)  # DeepSpeed reads it at import, and warns otherwise.
    from contour_rl.cluster.member import Member
    from contour_rl.learner.engine import join
    from contour_rl.learner.grpo import Grpo
    from contour_rl.learner.rules import BUILT_IN
    from contour_rl.sft.objective import Supervised

    join(rank, world, rendezvous, policy.device)
    if isinstance(config, SftRun):
        return Member(Supervised(policy, config.sft, config.stage, config.seed), config.learner, config.steps)
    advantage = rule.load() if rule and rule.where else BUILT_IN[config.grpo.advantage]
    grpo = Grpo(policy, config.grpo, config.rollout.temperature, config.rollout.action_noise, config.seed, advantage)
    return Member(grpo, config.learner, config.steps)


def rollout_worker(config: TrainRun, model: str, engine: str, scratch: Path) -> RolloutWorker:
    from contour_rl.rollout.engines import start_engine
    from contour_rl.rollout.worker import RolloutWorker

    policy = _policy(config, model)
    policy.add_adapter(config.seed)
    return RolloutWorker(policy, start_engine(engine, policy, config.rollout, scratch), config.rollout, config.seed)


def reward_worker(config: TrainRun) -> Scorer:
    os.environ.setdefault("POT_BACKEND_DISABLE_PYTORCH", "1")  # POT would import torch, and not use it.
    from contour_rl.cluster.scorer import Scorer

    return Scorer(config.scoring, config.grpo.estimator)


def evaluator(model: str) -> Evaluator:
    from contour_rl.evaluation.worker import Evaluator
    from contour_rl.policy import Segmenter

    return Evaluator(Segmenter.from_pretrained(model).policy)


def _policy(config: RunConfig, model: str) -> Policy:
    from contour_rl.policy.checkpoint import load_policy
    from contour_rl.policy.device import compute_dtype, default_device

    device = default_device()
    dtype = compute_dtype(config.precision, device)
    if isinstance(config, SftRun):
        whole = config.sft.tune == "all"
        return load_policy(model, device, dtype, seed=config.seed, sizes=config.architecture, exact_base=whole)
    return load_policy(model, device, dtype)
