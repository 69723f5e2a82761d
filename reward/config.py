"""Settings of the reward service. Defaults are the paper's."""

import os

from pydantic import Field, PositiveFloat, PositiveInt

from contour_rl.data.settings import Settings

EPSILON, DUSTBIN = 0.05, 0.25


class ScoringConfig(Settings):
    workers: PositiveInt | None = None
    """Reward workers, on one core each. The default is one for every two rollout workers."""
    epsilon: float = Field(default=EPSILON, ge=0.005)
    """The weight of the transport plan's entropy."""
    dustbin: float = Field(default=DUSTBIN, ge=0, le=1)
    """The quality of leaving a prediction or a target unmatched."""
    verifier: str | None = None
    """A model with the [SSVG head](ssvg.md#as-a-reward), for the term `vscv`."""
    use_gpu: bool = False
    """Whether each reward worker shares a rollout worker's GPU, for a reward that holds a model."""
    timeout_seconds: PositiveFloat = 30
    """A reward function that takes longer over one group has failed on it."""
    max_failure_rate: float = Field(default=0.25, ge=0, le=1)
    """The run stops if the reward fails on more than this share of the last 64 groups."""


def keep_torch_from_pot() -> None:
    """Call before importing POT, which would import torch and not use it."""
    os.environ.setdefault("POT_BACKEND_DISABLE_PYTORCH", "1")
