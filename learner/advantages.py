"""From a group's rewards and credits to an advantage for every decision."""

from dataclasses import dataclass

import numpy as np

from contour_rl.data.answers import BOX_LENGTH, decisions
from contour_rl.data.records import Estimator, Group, Score

REWARD_FLOOR = 0.02
"""A group whose rewards spread less than this has no grounding signal."""
GAIN_FLOOR = 0.001
"""The same for what the noise gained an instance."""
TILT_FLOOR = 1e-6
TILT = 0.5
NO_TARGET_SCALE = 0.5


@dataclass(frozen=True)
class Advantages:
    tokens: list[np.ndarray]
    """By rollout, one for each decision of its answer."""
    actions: np.ndarray
    """[instances, vertices], zero on padding. A vertex's actions share it over all steps."""


def advantages(group: Group, score: Score, estimator: Estimator) -> Advantages:
    overall = standardise(score.rewards, REWARD_FLOOR) * (1 if group.sample.targets else NO_TARGET_SCALE)
    tokens = []
    for rollout, span, advantage in zip(group.rollouts, group.spans, overall, strict=True):
        credits = score.credits[span]
        # A decision belongs to the box that it adds or places. To refuse or to stop belongs to none.
        owners = decisions(rollout.answer) // BOX_LENGTH
        by_box = tilted(advantage, credits, np.bincount(owners)[: len(credits)])
        tokens.append(np.append(by_box, advantage)[owners])
    return Advantages(tokens, _action_advantages(group, score, estimator, overall))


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


def _action_advantages(group: Group, score: Score, estimator: Estimator, overall: np.ndarray) -> np.ndarray:
    counts = group.contours.vertex_counts
    real = np.arange(group.contours.calm.shape[1]) < counts[:, None]
    result = np.zeros(real.shape)
    if not group.sample.targets:
        return result
    if estimator == "shared":
        for span, advantage in zip(group.spans, overall, strict=True):
            result[span] = tilted(advantage, score.credits[span], counts[span])[:, None]
    elif estimator == "paired":
        result[score.touching] = standardise(score.gains[score.touching], GAIN_FLOOR)
    elif score.touching.any():
        # A vertex makes only its share of an instance's gain, and the floor shrinks with it.
        counted = real & score.touching[:, None]
        result[counted] = standardise(score.gains[counted], GAIN_FLOOR / counts[score.touching].mean())
    return result * real
