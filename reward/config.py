"""Settings of the reward service. Defaults are the paper's."""

from pydantic import Field, PositiveInt

from contour_rl.data.settings import Settings

EPSILON, DUSTBIN = 0.05, 0.25


class ScoringConfig(Settings):
    workers: PositiveInt | None = None
    """Reward workers, on one core each. The default is one for every four rollout workers."""
    epsilon: float = Field(default=EPSILON, ge=0.005)
    """The weight of the transport plan's entropy."""
    dustbin: float = Field(default=DUSTBIN, ge=0, le=1)
    """The quality of leaving a prediction or a target unmatched."""
