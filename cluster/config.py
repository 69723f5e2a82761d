"""The config of a whole run, composed of each package's own. Importing it does not import torch."""

from pathlib import Path
from typing import Annotated, ClassVar, Literal, Self

from pydantic import (
    AfterValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PlainSerializer,
    PlainValidator,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from contour_rl.data.s3 import Place, place
from contour_rl.data.settings import Settings
from contour_rl.learner.config import GrpoConfig, LearnerConfig
from contour_rl.monitor.config import MonitorConfig
from contour_rl.policy.config import Architecture, Head
from contour_rl.reward.config import ScoringConfig
from contour_rl.reward.spec import Reward
from contour_rl.rollout.config import RolloutConfig
from contour_rl.sft.config import SftConfig

Location = Annotated[Place, PlainValidator(place), PlainSerializer(str, when_used="json")]


class ClusterConfig(Settings):
    address: str = Field(default="local", pattern=r"^(local|none|auto|[^/]+:\d+)$")
    """`local` starts a private Ray here. `none` uses no Ray. `auto` or `HOST:PORT` attaches to a running cluster."""
    gpus: NonNegativeInt | None = None
    """How many GPUs to plan for. The default is all that are free. Set it if an autoscaler must bring them."""
    gpu_memory_gb: PositiveFloat | None = None
    """The most that torch may take of a worker's GPU. Micro-batches are sized to it."""
    share_gpus: bool | None = None
    """Whether stage III's two sides take turns on the same GPUs. By default, only if there are too few."""
    wait_seconds: NonNegativeFloat = 600
    """How long to wait for resources that a running cluster lacks."""
    timeout_seconds: PositiveFloat = 600
    """A worker that finishes nothing for this long counts as hung. One that is starting gets at least 20 minutes."""
    retries: NonNegativeInt = 3
    """Failures that a run recovers from between one checkpoint and the next."""


class RunConfig(Settings):
    FREE_ON_RESUME: ClassVar[tuple[str, ...]] = (
        *("out", "steps", "checkpoint_every", "eval_every", "cluster.*", "*.workers", "learner.tokens_per_micro_batch"),
        *("compile", "cuda_graphs", "learner.activation_checkpointing"),
        *("rollout.engine", "rollout.groups_per_chunk", "rollout.max_staleness", "rollout.vllm_cache_gb"),
        *("monitor.*", "grpo.max_idle_steps", "scoring.use_gpu", "scoring.timeout_seconds", "scoring.max_failure_rate"),
        *("model", "data", "reward", "grpo.advantage", "scoring.verifier"),
    )
    """The keys that may change between a stop and its resume. The last five may move, if their content stays."""

    out: Location
    steps: PositiveInt
    model: str = Field(min_length=1)
    """The [model](models.md) to start from: a folder, a hub name, `TOWER+LANGUAGE`, `tiny` or `tiny-untrained`. A hub
    name may be pinned as `NAME@REVISION`."""
    data: Location | None = None
    """A data set. Without one, the demo's scenes are generated into the run folder."""
    mix: dict[str, Annotated[float, Field(ge=0, le=1000)]] = Field(default={})
    """`mix.<set>=W` puts that set's training expressions W times into each epoch. Sets not named count once."""
    head: Head = "contour"
    """What makes the masks: contours in the boxes of an answer, or [SSVG](ssvg.md). Stage III needs `contour`."""
    seed: NonNegativeInt = 0
    """Of the batches, the draws and any new weights."""
    precision: Literal["auto", "bf16", "fp32"] = "auto"
    """Of the frozen weights and the forward pass. `auto` is bf16 [where that pays](training.md#precision)."""
    compile: bool | Literal["auto"] = "auto"
    """Whether torch.compile is used on the language blocks and the contour head. `auto` is [where it pays](gpus.md)."""
    cuda_graphs: bool = True
    """Whether the built-in decoder replays its passes as CUDA graphs on a GPU."""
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
    monitor: MonitorConfig = MonitorConfig()

    @model_validator(mode="after")
    def _ranks_need_ray(self) -> Self:
        if self.cluster.address == "none" and (self.learner.workers or 1) > 1:
            raise ValueError("learner.workers above 1 needs Ray, and cluster.address is none")
        return self


class SftLearnerConfig(LearnerConfig):
    """The paper's stage II."""

    head_rate: NonNegativeFloat = 1e-4
    warmup_steps: NonNegativeInt = 300
    final_rate_share: float = Field(default=0.05, ge=0, le=1)
    weight_decay: NonNegativeFloat = 0.05


class SftRun(RunConfig):
    out: Location = Path("runs/sft")
    steps: PositiveInt = 6000
    stage: int = Field(default=2, ge=1, le=2)
    """1 trains grounding. 2 trains grounding and contours."""
    expressions_per_step: PositiveInt = 48
    """Over all ranks."""
    sft: SftConfig = SftConfig()
    architecture: Architecture = Architecture()
    learner: SftLearnerConfig = SftLearnerConfig()


class TrainRun(RunConfig):
    out: Location = Path("runs/train")
    """The run folder, which may be on S3. Running again with the same one resumes."""
    steps: PositiveInt = 1500
    """Updates in the whole run."""
    groups_per_step: PositiveInt = 16
    """Expressions a step, over all workers."""
    no_target_share: float = Field(default=0.25, ge=0, lt=1)
    """No-target expressions, where the data has any, are repeated until they make this share of the groups."""
    reward: Annotated[str, AfterValidator(lambda spec: str(Reward.parse(spec)))] = "dect"
    """A [reward](rewards.md): a built-in name, `file.py:function`, or a weighted sum of those."""
    rollout: RolloutConfig = RolloutConfig()
    scoring: ScoringConfig = ScoringConfig()
    grpo: GrpoConfig = GrpoConfig()

    @model_validator(mode="after")
    def _has_contours(self) -> Self:
        if self.head != "contour":
            raise ValueError("stage III needs the contour head: the SSVG head is trained by contour-rl sft alone")
        return self

    @model_validator(mode="after")
    def _every_worker_has_work(self) -> Self:
        size, workers = self.rollout.groups_per_chunk, self.rollout.workers
        if workers and self.groups_per_step <= (size or 1) * (workers - 1):
            raise ValueError(
                f"rollout.workers is {workers}, but {self.groups_per_step} groups_per_step in chunks of {size or 1} "
                "leave some idle"
            )
        return self
