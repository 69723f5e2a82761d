"""A rollout as a reward function sees it."""

from functools import cached_property
from typing import Any

import numpy as np
from PIL import Image

from contour_rl.data import answers, masks
from contour_rl.data.masks import Rle
from contour_rl.data.records import Group
from contour_rl.data.sample import Sample


class _Truth:
    """What the rollouts of a group share."""

    def __init__(self, sample: Sample) -> None:
        self.sample = sample

    @cached_property
    def photo(self) -> Image.Image:
        return self.sample.photo.decode()

    @cached_property
    def targets(self) -> np.ndarray:
        dense = masks.decode_all(self.sample.masks, self.sample.photo.height, self.sample.photo.width)
        dense.flags.writeable = False
        return dense


class RolloutView:
    """One answer, with M instances, to an expression with N targets. Coordinates are (x, y) pixels of the photo.

    The photo and dense masks are made only if they are asked for.
    """

    def __init__(self, truth: _Truth, answer: answers.Answer, rings: list[np.ndarray]) -> None:
        self._truth, self._answer, self._rings, sample = truth, answer, rings, truth.sample
        self.id: str = sample.id
        self.expression: str = sample.expression
        self.extra: dict[str, Any] = sample.extra
        self.size: tuple[int, int] = sample.photo.width, sample.photo.height
        self.target_rles: list[Rle] = sample.masks

    @cached_property
    def photo(self) -> Image.Image:
        return self._truth.photo.copy()

    @cached_property
    def boxes(self) -> np.ndarray:
        """[M, 4]: x1, y1, x2, y2."""
        return answers.to_boxes(self._answer) * self._truth.sample.scale

    @cached_property
    def contours(self) -> list[np.ndarray]:
        """Each [vertices, 2]."""
        return [ring * self.size for ring in self._rings]

    @cached_property
    def rles(self) -> list[Rle]:
        return [masks.from_ring(ring, *self.size[::-1]) for ring in self._rings]

    @cached_property
    def masks(self) -> np.ndarray:
        """[M, height, width], boolean."""
        return masks.decode_all(self.rles, *self.size[::-1])

    @property
    def targets(self) -> np.ndarray:
        """[N, height, width], boolean."""
        return self._truth.targets

    @property
    def target_boxes(self) -> np.ndarray:
        return self._truth.sample.boxes * self._truth.sample.scale

    @cached_property
    def ious(self) -> np.ndarray:
        """Of each mask with each target, [M, N]."""
        return masks.iou(self.rles, self.target_rles)


def views_of(group: Group, *rings: np.ndarray) -> list[list[RolloutView]]:
    """The group's rollouts, with each of the given sets of contours."""
    truth, counts, sets = _Truth(group.sample), group.contours.vertex_counts, []
    for own in rings:
        cut = [ring[:count] for ring, count in zip(own, counts, strict=True)]
        pairs = zip(group.rollouts, group.spans, strict=True)
        sets.append([RolloutView(truth, rollout.answer, cut[span]) for rollout, span in pairs])
    return sets
