"""The built-in advantage rules, written as a user's would be."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from contour_rl.data.records import Estimator

# The floors are shares of the reward's range.
REWARD_FLOOR = 0.02
"""A group whose rewards spread less than this has no grounding signal."""
GAIN_FLOOR = 0.001
"""The same for what the noise gained an instance."""
TILT_FLOOR = 1e-6
TILT = 0.5
NO_TARGET_SCALE = 0.5


@dataclass(frozen=True)
class ScoredGroup:
    """The G rollouts of one expression, which have n instances between them."""

    rewards: np.ndarray
    """[G]"""
    credits: np.ndarray
    """[n]"""
    gains: np.ndarray
    """What the noise earned: [n, vertices] where that is known by vertex, and otherwise [n, 1]."""
    counted: np.ndarray
    """[n]: whether it overlaps a target, or its noise changed a term."""
    spans: list[slice]
    """The instances of each rollout."""
    decisions: np.ndarray
    """[n]: the tokens that chose each box."""
    real: np.ndarray
    """[n, vertices]: false on padding."""
    has_target: bool
    estimator: Estimator
    scale: float
    """The reward's range."""


Rule = Callable[[ScoredGroup], np.ndarray | tuple[np.ndarray, ...]]
"""Gives advantages for the rollouts, [G]; then, if it likes, for the boxes, [n], and the actions, [n, vertices]."""


def grpo(group: ScoredGroup) -> np.ndarray:
    """One advantage for all of a rollout."""
    return standardise(group.rewards, REWARD_FLOOR * group.scale) * (1 if group.has_target else NO_TARGET_SCALE)


def dect(group: ScoredGroup) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """A rollout's advantage, tilted towards its instances with more credit."""
    overall = grpo(group)

    def by_instance(weights: np.ndarray) -> np.ndarray:
        pairs = zip(overall, group.spans, strict=True)
        return np.concatenate([tilted(own, group.credits[span] / group.scale, weights[span]) for own, span in pairs])

    shared = by_instance(group.real.sum(axis=1)) if group.estimator == "shared" else None
    return overall, by_instance(group.decisions), action_advantages(group, shared)


def action_advantages(group: ScoredGroup, shared: np.ndarray | None) -> np.ndarray:
    """By the run's estimator. `shared` is what each instance gets under the one of that name."""
    result = np.zeros(group.real.shape)
    if not group.has_target:
        return result
    if group.estimator == "shared":
        assert shared is not None
        result[:] = shared[:, None]
    elif group.gains.shape[1] == 1:
        result[group.counted] = standardise(group.gains[group.counted], GAIN_FLOOR * group.scale)
    elif group.counted.any():
        # A vertex makes only its share of an instance's gain, and the floor shrinks with it.
        counted, vertices = group.real & group.counted[:, None], group.real[group.counted].sum(axis=1).mean()
        result[counted] = standardise(group.gains[counted], GAIN_FLOOR * group.scale / vertices)
    return result


def standardise(values: np.ndarray, floor: float) -> np.ndarray:
    """Zeros if the spread is under `floor`, so that rounding residue never becomes a signal."""
    spread = values.std() if values.size else 0
    return (values - values.mean()) / spread if spread >= floor else np.zeros_like(values)


def tilted(advantage: float, credits: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """A rollout's advantage for each of its instances, raised for the better ones. Its sign never flips."""
    if not len(credits):
        return credits
    centred = credits - np.average(credits, weights=weights)
    largest = np.abs(centred).max()
    return advantage + TILT * abs(advantage) * (centred / largest if largest >= TILT_FLOOR else 0 * centred)


BUILT_IN: dict[str, Rule] = {"dect": dect, "grpo": grpo}
