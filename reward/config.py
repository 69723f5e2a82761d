"""Settings of the reward service. Defaults are the paper's."""

from pydantic import Field, PositiveFloat, PositiveInt

from contour_rl.data.settings import Settings

EPSILON, DUSTBIN = 0.05, 0.25


class ScoringConfig(Settings):
    workers: PositiveInt | None = None
    """Reward workers, on one core each. The default is one for every four rollout workers."""
    epsilon: float = Field(default=EPSILON, ge=0.005)
    """The weight of the transport plan's entropy."""
    dustbin: float = Field(default=DUSTBIN, ge=0, le=1)
    """The quality of leaving a prediction or a target unmatched."""
    use_gpu: bool = False
    """Whether each reward worker shares a rollout worker's GPU, for a reward that holds a model."""
    timeout_seconds: PositiveFloat = 30
    """A reward function that takes longer over one group has failed on it."""
    max_failure_rate: float = Field(default=0.25, ge=0, le=1)
    """The run stops if the reward fails on more than this share of the last 64 groups."""
