"""The config of a whole run, composed of each package's own. Importing it does not import torch."""

from pathlib import Path
from typing import Annotated, ClassVar, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt, model_validator

from contour_rl.data.settings import Settings
from contour_rl.learner.config import GrpoConfig, LearnerConfig
from contour_rl.policy.config import Architecture
from contour_rl.reward.config import ScoringConfig
from contour_rl.rollout.config import RolloutConfig
from contour_rl.sft.config import SftConfig


class ClusterConfig(Settings):
    address: Literal["local", "none"] = "local"
    """`local` starts a private Ray on this machine. `none` runs the workers in this process, without Ray."""


class RunConfig(Settings):
    FREE_ON_RESUME: ClassVar[frozenset[str]] = frozenset(
        {
            *("out", "steps", "checkpoint_every", "eval_every", "cluster.address"),
            *("learner.workers", "learner.tokens_per_micro_batch", "scoring.workers"),
            *("rollout.workers", "rollout.engine", "rollout.groups_per_chunk", "rollout.vllm_cache_gb"),
        }
    )
    """The keys that may change between a stop and its resume."""

    out: Path
    steps: PositiveInt
    model: str = Field(min_length=1)
    """The [model](models.md) to start from: a folder, a hub name, `TOWER+LANGUAGE`, `tiny` or `tiny-untrained`."""
    data: Path | None = None
    """A data set. Without one, the demo's scenes are generated into the run folder."""
    mix: dict[str, Annotated[float, Field(ge=0, le=1000)]] = Field(default={})
    """`mix.<set>=W` puts that set's training expressions W times into each epoch. Sets not named count once."""
    head: Literal["contour"] = "contour"
    """What turns boxes into masks."""
    seed: NonNegativeInt = 0
    """Of the batches, the draws and any new weights."""
    precision: Literal["auto", "bf16", "fp32"] = "auto"
    """Of the frozen weights and the forward pass. `auto` is bf16 on a GPU. What trains is always fp32."""
    expressions_per_image: PositiveInt = 4
    """How many of a photo's expressions are sampled together, and share its pass."""
    checkpoint_every: PositiveInt = 100
    """Steps between saves."""
    eval_split: str | None = None
    """The held-out split. Without one, some training photos are set aside, or the demo's scenes use `val`."""
    eval_every: NonNegativeInt = 250
    """Steps between measurements. With 0, the model is measured only before and after."""
    eval_expressions: PositiveInt = 2000
    """The most held-out expressions to measure on."""
    learner: LearnerConfig = LearnerConfig()
    cluster: ClusterConfig = ClusterConfig()

    @model_validator(mode="after")
    def _ranks_need_ray(self) -> Self:
        if self.cluster.address == "none" and self.learner.workers > 1:
            raise ValueError("learner.workers above 1 needs Ray, and cluster.address is none")
        return self


class SftLearnerConfig(LearnerConfig):
    """The paper's stage II."""

    contour_rate: NonNegativeFloat = 1e-4
    warmup_steps: NonNegativeInt = 300
    final_rate_share: float = Field(default=0.05, ge=0, le=1)
    weight_decay: NonNegativeFloat = 0.05


class SftRun(RunConfig):
    out: Path = Path("runs/sft")
    steps: PositiveInt = 6000
    stage: int = Field(default=2, ge=1, le=2)
    """1 trains grounding. 2 trains grounding and contours."""
    expressions_per_step: PositiveInt = 48
    """Over all ranks."""
    sft: SftConfig = SftConfig()
    architecture: Architecture = Architecture()
    learner: SftLearnerConfig = SftLearnerConfig()


class TrainRun(RunConfig):
    out: Path = Path("runs/train")
    """The run folder. Running again with the same one resumes."""
    steps: PositiveInt = 1500
    """Updates in the whole run."""
    groups_per_step: PositiveInt = 16
    """Expressions a step, over all workers."""
    no_target_share: float = Field(default=0.25, ge=0, lt=1)
    """No-target expressions, where the data has any, are repeated until they make this share of the groups."""
    reward: Literal["dect"] = "dect"
    """Dustbin-augmented entropic credit transport."""
    rollout: RolloutConfig = RolloutConfig()
    scoring: ScoringConfig = ScoringConfig()
    grpo: GrpoConfig = GrpoConfig()

    @model_validator(mode="after")
    def _every_worker_has_work(self) -> Self:
        size, workers = self.rollout.groups_per_chunk, self.rollout.workers
        if self.groups_per_step <= size * (workers - 1):
            raise ValueError(
                f"rollout.workers is {workers}, but {self.groups_per_step} groups_per_step in chunks of {size} "
                "leave some idle: lower rollout.groups_per_chunk"
            )
        return self
