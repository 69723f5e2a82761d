"""Settings of what a run records."""

from pydantic import NonNegativeFloat, NonNegativeInt

from contour_rl.data.settings import Settings


class MonitorConfig(Settings):
    rollouts_mb: NonNegativeFloat = 200
    """The most that stage III's `rollouts/` may hold. The oldest files go first."""
    picture_every: NonNegativeInt = 100
    """Steps between TensorBoard's pictures of a group in stage III. With 0 there are none."""
    wandb: str | None = None
    """A Weights & Biases project to send the figures and pictures to. It needs the `wandb` extra."""
