"""Settings of the learner. Defaults are the paper's stage III, but for the estimator and the reference."""

import math
import re
from typing import Annotated, Literal

from pydantic import AfterValidator, Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from contour_rl.data.records import Estimator
from contour_rl.data.settings import Settings
from contour_rl.reward.code import Code


class LearnerConfig(Settings):
    workers: PositiveInt | None = None
    """DeepSpeed ranks, each with a GPU where there are any. The default [follows](clusters.md#placement) from them."""
    tokens_per_micro_batch: PositiveInt | None = None
    """Bounds memory. The default is 4,096 on a CPU, and on a GPU as many as [fit](gpus.md#memory)."""
    activation_checkpointing: bool = False
    """Compute each layer again in the backward pass. It takes a third more time, and far less memory."""
    vlim_rate: NonNegativeFloat = 2e-6
    """The peak learning rate of the VLIM."""
    head_rate: NonNegativeFloat = 1e-5
    """That of the head. In stage III, a branch whose rate is 0 is not computed."""
    warmup_steps: NonNegativeInt = 50
    """Steps over which the rates rise to their peaks."""
    final_rate_share: float = Field(default=1.0, ge=0, le=1)
    """A cosine takes the rates down to this share by the last step."""
    weight_decay: NonNegativeFloat = 0.0
    """AdamW's."""
    max_grad_norm: PositiveFloat = 1.0
    """The VLIM and the head are each clipped to this."""
    muon: bool = False
    """Orthogonalise each matrix's update. An untrained model needs it to learn what words refer to."""

    @property
    def peaks(self) -> dict[str, float]:
        return {"vlim": self.vlim_rate, "head": self.head_rate}

    def rates(self, step: int, steps: int) -> dict[str, float]:
        """By branch. Steps count from 1."""
        decayed = max(0, step - self.warmup_steps) / max(1, steps - self.warmup_steps)
        share = self.final_rate_share + (1 - self.final_rate_share) * (1 + math.cos(math.pi * decayed)) / 2
        share *= min(1, step / max(1, self.warmup_steps))
        return {branch: share * peak for branch, peak in self.peaks.items()}


def _rule(spec: str) -> str:
    if not re.fullmatch(r"dect|grpo|.+:\w+", spec):
        raise ValueError(f"give dect, grpo, file.py:function or module:function, not {spec!r}")
    return str(Code.named(spec))


class GrpoConfig(Settings):
    estimator: Estimator = "vertex"
    """How the contour's actions get their advantages."""
    advantage: Annotated[str, AfterValidator(_rule)] = "dect"
    """The [advantage rule](rewards.md#advantage-rules): `dect`, `grpo` or `file.py:function`."""
    max_idle_steps: PositiveInt = 50
    """The run stops after this many steps in a row with no learning signal."""
    clip: PositiveFloat = 0.2
    """How far the ratio may stray from 1 before a decision stops pulling."""
    kl: NonNegativeFloat = 0.02
    """The weight of the grounding branch's KL term."""
    reference: Literal["initial", "no_lora"] = "initial"
    """The VLIM as the stage began, or the current one with LoRA off."""
