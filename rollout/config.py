"""Settings of the rollout workers. Defaults are the paper's."""

from typing import Literal

from pydantic import Field, PositiveFloat, PositiveInt

from contour_rl.data.settings import Settings


class RolloutConfig(Settings):
    engine: Literal["auto", "vllm", "torch"] = "auto"
    """`auto` is vLLM where it is installed and each rollout worker has a GPU of its own, and torch elsewhere."""
    workers: PositiveInt | None = None
    """Rollout workers. By default it [follows](clusters.md#placement) from the GPUs."""
    groups_per_chunk: PositiveInt | None = None
    """The groups that travel as one batch. The default is 16, or fewer so that each worker and rank has a chunk."""
    max_staleness: int | None = Field(default=None, ge=0, le=8)
    """Versions of the weights by which rollouts may lag. The default is 1 on GPUs of their own, and otherwise 0."""
    rollouts_per_group: int = Field(default=8, ge=2)
    """Answers sampled for each expression."""
    temperature: float = Field(default=0.7, ge=0.01, le=2)
    """Of the sampled answers, and of the loss."""
    action_noise: PositiveFloat = 0.05
    """The standard deviation of a sampled action around its mean."""
    vllm_cache_gb: PositiveFloat = 2.0
    """Memory for vLLM's keys and values."""
