"""How one machine's GPUs are shared out, and which rollout engine suits the result."""

import math
from dataclasses import dataclass
from importlib.util import find_spec

from contour_rl.cluster.config import TrainRun
from contour_rl.data.errors import UserError

LEARNER_SHARE = 0.6
"""Of a shared GPU. It is over a half, so that no two ranks land on the same one."""


@dataclass(frozen=True)
class Placement:
    learner_gpus: float
    rollout_gpus: float = 0


def place(gpus: int, learners: int, rollouts: int = 0) -> Placement:
    """The GPUs of each worker. They all fit if the learners are placed first."""
    if not gpus:
        return Placement(0)
    if learners > gpus:
        raise UserError(f"learner.workers is {learners}, and each needs a GPU, but there are {gpus}")
    if learners + rollouts <= gpus:
        return Placement(1, 1)
    return Placement(LEARNER_SHARE, math.floor(100 * (1 - LEARNER_SHARE) / math.ceil(rollouts / gpus)) / 100)


def choose_engine(config: TrainRun, placement: Placement) -> str:
    """vLLM holds another copy of the weights, which pays only on a GPU of its own."""
    engine, obstacle = config.rollout.engine, None
    if engine == "torch":
        return engine
    if find_spec("vllm") is None:
        obstacle = "it is not installed: install contour-rl with its vllm extra"
    elif placement.rollout_gpus and config.precision == "fp32":
        obstacle = "its LoRA kernels for GPUs don't take precision=fp32"
    if engine == "auto":
        return "vllm" if placement.rollout_gpus == 1 and not obstacle else "torch"
    if obstacle:
        raise UserError(f"rollout.engine is vllm, but {obstacle}")
    return engine
