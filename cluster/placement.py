"""How one machine's GPUs are shared out, and which rollout engine suits the result."""

import math
from dataclasses import dataclass
from importlib.util import find_spec

from contour_rl.data.errors import UserError
from contour_rl.rollout.config import RolloutConfig

LEARNER_SHARE = 0.6
"""Of a shared GPU. It is over a half, so that no two ranks land on the same one."""


@dataclass(frozen=True)
class Placement:
    learner_gpus: float
    rollout_gpus: float = 0


def place(gpus: int, learners: int, rollouts: int = 0) -> Placement:
    """The GPUs of each worker."""
    if not gpus:
        return Placement(0)
    if learners > gpus:
        raise UserError(f"learner.workers is {learners}, and each needs a GPU, but there are {gpus}")
    if learners + rollouts <= gpus:
        return Placement(1, 1)
    return Placement(LEARNER_SHARE, math.floor(100 * (1 - LEARNER_SHARE) / math.ceil(rollouts / gpus)) / 100)


def choose_engine(config: RolloutConfig, placement: Placement) -> str:
    """vLLM holds another copy of the weights, which pays only on a GPU of its own."""
    installed = config.engine != "torch" and find_spec("vllm") is not None
    if config.engine == "vllm" and not installed:
        raise UserError("rollout.engine is vllm, which is not installed: install contour-rl with its vllm extra")
    if config.engine == "auto":
        return "vllm" if installed and placement.rollout_gpus == 1 else "torch"
    return config.engine
