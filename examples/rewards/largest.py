"""Outline only the largest of the objects that the phrase refers to.

contour-rl train tiny reward=examples/rewards/largest.py:largest
"""

import numpy as np

from contour_rl.reward import RolloutView


def largest(rollout: RolloutView) -> tuple[float, np.ndarray]:
    """A score, and a credit for each instance. Any further box halves the score, or worse."""
    count = len(rollout.boxes)
    if not count or not len(rollout.targets):
        return float(count == len(rollout.targets)), np.zeros(count)
    credits = rollout.ious[:, rollout.targets.sum(axis=(1, 2)).argmax()]
    return credits.max() / count, credits
