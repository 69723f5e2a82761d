"""What a benchmark compares the loop with: the same model taking one rollout at a time, and the hardware's peak."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch.utils.flop_counter import FlopCounterMode, sdpa_backward_flop_count, sdpa_flop_count

from contour_rl.cluster import roles
from contour_rl.cluster.config import TrainRun
from contour_rl.data import stopwatch
from contour_rl.data.records import Chunk, Group
from contour_rl.data.sample import Sample
from contour_rl.data.tally import Tally
from contour_rl.learner.rules import ScoredGroup, dect
from contour_rl.policy.decoder import Generation
from contour_rl.policy.model import Policy, is_base
from contour_rl.policy.packing import Query
from contour_rl.policy.views import View
from contour_rl.policy.vlim import Reading
from contour_rl.reward.worker import RewardWorker
from contour_rl.rollout.engines import TorchEngine
from contour_rl.rollout.worker import RolloutWorker

CPU_ATTENTION = {
    torch.ops.aten._scaled_dot_product_flash_attention_for_cpu: lambda *shapes, **_: sdpa_flop_count(*shapes[:3]),
    torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward: lambda *shapes, **_: sdpa_backward_flop_count(
        *shapes[:4]
    ),
}


def never_zero(group: ScoredGroup) -> tuple[np.ndarray, ...]:
    """DECT's advantages, moved off zero: random weights earn no signal, and the learner would skip them."""
    return tuple(np.where(part == 0, 1.0, part) for part in dect(group))


class Rereading(TorchEngine):
    """Keeps nothing from generation, not even the tower's output."""

    sample_now: Sample

    def sample(self, queries: Sequence[Query], seeds: Sequence[int]) -> Generation:
        def read(answered: Sequence[Query]) -> Reading:
            (view,) = self.policy.vlim.look([self.sample_now.photo])
            return self.policy.vlim([replace(answered[0], view=view)], self.config.temperature)

        return replace(super().sample(queries, seeds), read=read)


class Yardsticks:
    def __init__(self, config: TrainRun) -> None:
        self.config, self.policy = config, roles.load(config, config.model)
        self._grpo = roles.grpo(config, self.policy, never_zero)
        self._scorer = RewardWorker(config.scoring, config.grpo.estimator)
        for name, parameter in self.policy.named_parameters():
            parameter.requires_grad_(not is_base(name))

    def baseline_seconds(self, samples: Sequence[Sample]) -> float:
        """For a group, in the authors' order: each pass of each rollout decodes and encodes the photo anew.

        It has our blocks, grammar and reward, and takes no optimiser step, all of which favour it.
        """
        alone = self.config.rollout.model_copy(update={"rollouts_per_group": 1})
        worker = RolloutWorker(self.policy, engine := Rereading(self.policy, alone), alone, self.config.seed)

        def one_rollout(slot: int) -> None:
            engine.sample_now = sample = samples[slot % len(samples)]
            groups, _ = worker.roll_out(Chunk(1, slot, [sample]))
            with self.policy.autocast(), torch.no_grad():
                _, views = (self.policy.vlim.look([sample.photo]) for _ in ("reference", "update"))
            self._learn(groups, views)

        slots = range(self.config.rollout.rollouts_per_group)
        for slot in slots if self.policy.device.type == "cuda" else slots[:1]:  # cuDNN plans once for each shape.
            one_rollout(slot)
        return sum(_seconds(one_rollout, slot) for slot in slots)

    def operations(self, samples: list[Sample]) -> float:
        """The floating-point operations of a group as the loop computes it, counted on one photo's samples."""
        rollout = self.config.rollout
        worker = RolloutWorker(self.policy, TorchEngine(self.policy, rollout), rollout, self.config.seed)
        with FlopCounterMode(display=False, custom_mapping=CPU_ATTENTION) as counter:
            self._learn(*worker.roll_out(Chunk(1, 0, samples)))
        return counter.get_total_flops() / len(samples)

    def _learn(self, groups: list[Group], views: list[View]) -> None:
        items = self._grpo.prepare(1, [(groups, views, self._scorer.score(groups))], Tally())
        for loss in self._grpo.losses(items, Tally()):
            loss.backward()


def peak_operations_per_second(policy: Policy) -> float:
    """The best of a few large matrix products, in the policy's precision."""
    side = 8192 if policy.device.type == "cuda" else 1536
    matrix = torch.randn(side, side, device=policy.device, dtype=policy.dtype)
    return 2 * side**3 / min(_seconds(torch.nn.functional.linear, matrix, matrix) for _ in range(8))


def _seconds(work: Callable[..., object], *args: object) -> float:
    stopwatch.restart()
    work(*args)
    stopwatch.lap("rest")
    return sum(stopwatch.restart().values())
