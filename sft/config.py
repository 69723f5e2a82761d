"""Settings of the supervised objectives. Defaults are the paper's stage II, but for the rings."""

from typing import Literal

from pydantic import Field, PositiveInt

from contour_rl.data.settings import Settings


class SftConfig(Settings):
    tune: Literal["adapter", "all"] = "adapter"
    """What trains in the VLIM: LoRA, the projector and any added tokens, or every weight, for an untrained model."""
    vlim_steps: int = Field(default=750, ge=0)
    """A stage that trains a head freezes the VLIM after this many steps."""
    dropout: float = Field(default=0.1, ge=0, lt=1)
    """In the head."""
    jitter_steps: PositiveInt = 3000
    """Steps over which the error put into each edge of a true box grows from 5% to 10%."""
    rings: Literal["bridged", "largest"] = "bridged"
    """What a ring is taught to follow: all parts and holes of an object, or only its largest part as in the paper."""
    region_grid: int = Field(default=128, ge=8, le=512)
    """The side of the grid on which the region loss compares masks."""
