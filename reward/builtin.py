"""The built-in terms. They are written as a user's would be, and each spans a range of 1."""

from collections.abc import Callable
from typing import Any

import numpy as np

from contour_rl.data import masks
from contour_rl.data.masks import Rle
from contour_rl.reward.view import RolloutView


def mask_iou(rollout: RolloutView) -> np.ndarray:
    return rollout.ious


def box_iou(rollout: RolloutView) -> np.ndarray:
    return masks.box_iou(rollout.boxes, rollout.target_boxes)


def union_iou(rollout: RolloutView) -> float:
    return _of_unions(rollout, lambda found, truth: masks.iou([found], [truth]).item())


def boundary_iou(rollout: RolloutView) -> float:
    return _of_unions(rollout, masks.boundary_iou)


def count(rollout: RolloutView) -> float:
    found, wanted = len(rollout.boxes), len(rollout.target_rles)
    return -abs(found - wanted) / max(found, wanted, 1)


def _of_unions(rollout: RolloutView, measure: Callable[[Rle, Rle], float]) -> float:
    if not rollout.target_rles:
        return float(not rollout.rles)
    return measure(*(masks.union(own, *rollout.size[::-1]) for own in (rollout.rles, rollout.target_rles)))


FUNCTIONS: dict[str, Callable[[RolloutView], Any]] = {
    **dict.fromkeys(("dect", "hungarian", "dect_no_dustbin"), mask_iou),
    **{function.__name__: function for function in (union_iou, box_iou, boundary_iou, count)},
}
