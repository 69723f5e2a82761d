"""From a config and the GPUs found, to how many workers there are and where each runs."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from itertools import cycle, islice

from contour_rl.cluster.config import SftRun, TrainRun
from contour_rl.data.errors import UserError
from contour_rl.data.toolchain import has_c_compiler

GROUPS_PER_CHUNK = 16
ROLLOUT_WORKERS_PER_REWARD_WORKER = 2


@dataclass(frozen=True)
class Plan:
    """Each worker has a seat, which is a core on some node. Workers that share a seat take turns."""

    gpus: int
    """This many of the first seats have a GPU too."""
    learners: Sequence[int] = ()
    rollouts: Sequence[int] = ()
    rewards: Sequence[int] = ()
    evaluators: Sequence[int] = ()
    engine: str = "torch"
    staleness: int = 0
    groups_per_chunk: int = GROUPS_PER_CHUNK
    ranks_roll_out: bool = False
    """Whether the ranks are the rollout workers too. Then the weights exist once, and never travel."""

    @property
    def seats(self) -> int:
        return 1 + max((*self.learners, *self.rollouts, *self.rewards, *self.evaluators))

    def describe(self) -> str:
        teams = [_some(len(self.learners), "learner rank")] if self.learners else []
        teams += [_some(len(self.evaluators), "evaluation worker")] if self.evaluators else []
        where = f"on {_some(self.gpus, 'GPU')}" if self.gpus else "with no GPU"
        if not self.rollouts:
            return f"{teams[0]} {where}"
        if self.ranks_roll_out:
            return f"{teams[0]} doing the rollouts too, {_some(len(self.rewards), 'reward worker')} {where}"
        teams += [_some(len(self.rollouts), f"{self.engine} rollout worker"), _some(len(self.rewards), "reward worker")]
        pace = f"rollouts run {_some(self.staleness, 'version')} ahead" if self.staleness else "they take turns"
        return f"{', '.join(teams)} {where}; {pace}"


def plan_sft(config: SftRun, gpus: int) -> Plan:
    ranks = config.learner.workers or _within(gpus, config.expressions_per_step / config.expressions_per_image)
    return Plan(ranks if gpus else 0, range(ranks))


def plan_train(config: TrainRun, gpus: int) -> Plan:
    """The two sides cost about the same, so by default each gets half of the GPUs, as far as a step has photos."""
    photos = config.groups_per_step / config.expressions_per_image
    ranks, workers, staleness = config.learner.workers, config.rollout.workers, config.rollout.max_staleness
    share = config.cluster.share_gpus
    if not gpus:
        share = not staleness
    elif share is None:
        share = gpus < (ranks or 1) + (workers or 1)
    if share:
        ranks, workers = ranks or _within(gpus, photos), workers or _within(gpus, photos)
        rollouts = [index % max(gpus, ranks) if gpus else index for index in range(workers)]
    else:
        ranks = ranks or _within(gpus - (workers or gpus // 2), photos)
        workers = workers or _within(gpus - ranks, photos)
        rollouts = list(range(ranks, ranks + workers))
    staleness = int(not share) if staleness is None else staleness
    used = max(ranks, max(rollouts) + 1)
    first = used if staleness else 0
    scorers = config.scoring.workers or math.ceil(workers / ROLLOUT_WORKERS_PER_REWARD_WORKER)
    even_share = max(1, config.groups_per_step // max(ranks, workers))
    engine = _engine(config, on_gpu=gpus > 0, own_gpu=gpus > 0 and not share)
    one_place = config.cluster.address == "none" or config.cluster.share_gpus or (gpus > 0 and share)
    return Plan(
        gpus=used if gpus else 0,
        learners=range(ranks),
        rollouts=rollouts,
        rewards=list(islice(cycle(rollouts), scorers)) if config.scoring.use_gpu else range(first, first + scorers),
        engine=engine,
        staleness=staleness,
        groups_per_chunk=config.rollout.groups_per_chunk or min(GROUPS_PER_CHUNK, even_share),
        ranks_roll_out=bool(one_place) and engine == "torch" and workers == ranks,
    )


def plan_eval(workers: int | None, gpus: int) -> Plan:
    count = workers or max(1, gpus)
    return Plan(min(count, gpus), evaluators=[index % (gpus or count) for index in range(count)])


def _within(gpus: int, photos: float) -> int:
    return max(1, min(gpus, math.ceil(photos)))


def _engine(config: TrainRun, *, on_gpu: bool, own_gpu: bool) -> str:
    """vLLM holds another copy of the weights, which pays only on a GPU of its own."""
    engine, obstacle = config.rollout.engine, None
    if engine == "torch":
        return engine
    if find_spec("vllm") is None:
        obstacle = "it is not installed: install contour-rl with its vllm extra"
    elif on_gpu and config.precision == "fp32":
        obstacle = "its LoRA kernels for GPUs don't take precision=fp32"
    elif on_gpu and engine == "auto" and not has_c_compiler():
        obstacle = "its GPU kernels need a C compiler"
    if engine == "auto":
        return "vllm" if own_gpu and not obstacle else "torch"
    if obstacle:
        raise UserError(f"rollout.engine is vllm, but {obstacle}")
    return engine


def _some(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"
