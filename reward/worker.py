"""The reward service: it draws contours as run-length masks, and scores all of a chunk's rollouts in one batch."""

from collections.abc import Sequence

import numpy as np

from contour_rl.data import masks
from contour_rl.data.masks import Rle
from contour_rl.data.records import Estimator, Group, Score
from contour_rl.reward.config import ScoringConfig
from contour_rl.reward.gains import vertex_gains
from contour_rl.reward.transport import Transport, dustbin_credits


class RewardWorker:
    def __init__(self, config: ScoringConfig, estimator: Estimator) -> None:
        self.config, self.estimator = config, estimator

    def score(self, groups: Sequence[Group]) -> list[Score]:
        drawn = [_draw(g, g.contours.sampled if self.estimator == "shared" else g.contours.calm) for g in groups]
        qualities = [masks.iou(own, group.sample.masks) for own, group in zip(drawn, groups, strict=True)]
        problems = [quality[span] for quality, group in zip(qualities, groups, strict=True) for span in group.spans]
        solved = iter(dustbin_credits(problems, self.config.epsilon, self.config.dustbin))
        return [
            self._score(group, own, quality, [next(solved) for _ in group.rollouts])
            for group, own, quality in zip(groups, drawn, qualities, strict=True)
        ]

    def _score(self, group: Group, drawn: list[Rle], quality: np.ndarray, transports: list[Transport]) -> Score:
        plan = np.concatenate([transport.plan for transport in transports])
        credits = np.concatenate([transport.credits for transport in transports])
        if self.estimator == "vertex":
            gains = vertex_gains(group, plan, quality, np.array([masks.area(mask) for mask in drawn]))
        elif self.estimator == "paired":
            sampled = masks.iou(_draw(group, group.contours.sampled), group.sample.masks)
            gains = (plan * (sampled - quality)).sum(axis=1, keepdims=True)
        else:
            gains = np.zeros((len(credits), 0))
        return Score(np.array([transport.reward for transport in transports]), credits, quality.sum(axis=1) > 0, gains)


def _draw(group: Group, rings: np.ndarray) -> list[Rle]:
    photo, counts = group.sample.photo, group.contours.vertex_counts
    return [masks.from_ring(ring[:count], photo.height, photo.width) for ring, count in zip(rings, counts, strict=True)]
