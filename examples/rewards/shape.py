"""Prefer round outlines, whatever they are outlines of.

contour-rl train tiny "reward=dect + 0.5 * examples/rewards/shape.py:roundness"
"""

import numpy as np

from contour_rl.reward import RolloutView


def roundness(rollout: RolloutView) -> float:
    """A plain score: the mean of 4 pi area / perimeter squared, which is 1 for a circle."""
    scores = []
    for contour in rollout.contours:
        edges = np.roll(contour, -1, axis=0) - contour
        area = abs(contour[:, 0] @ edges[:, 1] - contour[:, 1] @ edges[:, 0]) / 2
        scores.append(4 * np.pi * area / np.linalg.norm(edges, axis=1).sum() ** 2)
    return float(np.mean(scores)) if scores else 0.0
