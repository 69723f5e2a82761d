"""Settings of the rollout workers. Defaults are the paper's."""

from typing import Literal

from pydantic import Field, PositiveFloat, PositiveInt

from contour_rl.data.settings import Settings


class RolloutConfig(Settings):
    engine: Literal["auto", "vllm", "torch"] = "auto"
    """`auto` is vLLM where it is installed and each rollout worker has a GPU of its own, and torch elsewhere."""
    workers: PositiveInt = 1
    """Rollout workers."""
    groups_per_chunk: PositiveInt = 8
    """The groups that a worker samples as one batch. A step needs at least a chunk for each worker."""
    rollouts_per_group: int = Field(default=8, ge=2)
    """Answers sampled for each expression."""
    temperature: float = Field(default=0.7, ge=0.01, le=2)
    """Of the sampled answers, and of the loss."""
    action_noise: PositiveFloat = 0.05
    """The standard deviation of a sampled action around its mean."""
    vllm_cache_gb: PositiveFloat = 2.0
    """Memory for vLLM's keys and values."""
