"""Dustbin-augmented entropic credit transport (DECT), for many rollouts at once."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import ArrayLike
from ot.batch import bregman_projection_batch

from contour_rl.reward.config import DUSTBIN, EPSILON

TOLERANCE = 1e-8
"""On every marginal of the plan."""
SWEEPS = 4
MAX_ROUNDS = 2000
MAX_NEWTON_STEP = 2.0
MAX_EXPONENT = 600
"""The widest range of quality / epsilon whose exponential float64 holds with room to spare."""


@dataclass(frozen=True)
class Transport:
    reward: float
    credits: np.ndarray
    """[predictions]"""
    plan: np.ndarray
    """[predictions, targets], without the dustbins."""


def dustbin_credits(
    qualities: Sequence[ArrayLike], epsilon: float = EPSILON, dustbin: float | None = DUSTBIN
) -> list[Transport]:
    """Softly match M predictions to N targets, for each M x N array of pairwise qualities.

    A prediction's credit is the quality that the plan brings it. The reward is the harmonic mean of the mean credit
    and the mean coverage of a target. With no prediction it is 0, and with no target 1 / (1 + M).

    With no `dustbin`, every prediction is spent on the targets, in equal shares. The reward is the mean credit.
    """
    if not epsilon > 0:
        raise ValueError(f"epsilon must be positive, not {epsilon}")
    arrays = [np.asarray(quality, dtype=np.float64) for quality in qualities]
    results: dict[int, Transport] = {}
    batches = defaultdict(list)
    for index, quality in enumerate(arrays):
        if quality.ndim != 2 or not np.isfinite(quality).all():
            raise ValueError(f"qualities[{index}] must be a finite M x N array; its shape is {quality.shape}")
        if quality.size:
            batches[max(4, 1 << (max(quality.shape) - 1).bit_length())].append(index)
        else:
            results[index] = _settled(np.zeros(quality.shape), quality)
    for indices in batches.values():
        for index, plan in zip(indices, _plans([arrays[i] for i in indices], epsilon, dustbin), strict=True):
            results[index] = found = _settled(plan, arrays[index])
            if dustbin is None:
                results[index] = replace(found, reward=float(found.credits.mean()))
    return [results[index] for index in range(len(arrays))]


def hungarian_credits(quality: np.ndarray) -> Transport:
    """The best one-to-one matching, in the place of the transport's soft one."""
    from scipy.optimize import linear_sum_assignment

    plan = np.zeros(quality.shape)
    plan[linear_sum_assignment(quality, maximize=True)] = 1
    return _settled(plan, quality)


def _settled(plan: np.ndarray, quality: np.ndarray) -> Transport:
    (predictions, targets), credits = quality.shape, (plan * quality).sum(axis=1)
    # The harmonic mean of total / M and total / N.
    return Transport(
        2 * float(credits.sum()) / (predictions + targets) if targets else 1 / (1 + predictions), credits, plan
    )


def _plans(qualities: Sequence[np.ndarray], epsilon: float, dustbin: float | None) -> list[np.ndarray]:
    """Problems of different shapes share a batch. Each is padded to a square by a block that is closed to it."""
    size = max(max(quality.shape) for quality in qualities) + 2
    scores = np.full((len(qualities), size, size), -np.inf)
    rows, columns = np.empty((2, len(qualities), size))
    for index, quality in enumerate(qualities):
        m, n = quality.shape
        own = ([1.0] * m, [m / n] * n) if dustbin is None else ([1.0] * m + [n], [1.0] * n + [m])
        height, width = map(len, own)
        scores[index, :height, :width] = scores[index, height:, width:] = dustbin or 0
        scores[index, :m, :n] = quality
        rows[index], columns[index] = (side + [1 / (size - len(side))] * (size - len(side)) for side in own)
    exponents = (scores - scores.max(axis=(1, 2), keepdims=True)) / epsilon
    if exponents.min(where=np.isfinite(exponents), initial=0) < -MAX_EXPONENT:
        raise ValueError(f"the qualities span more than {MAX_EXPONENT} epsilons: scale them down, or raise epsilon")
    plans = _balance(np.exp(exponents), rows, columns)
    return [plan[: quality.shape[0], : quality.shape[1]] for plan, quality in zip(plans, qualities, strict=True)]


def _balance(plans: np.ndarray, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """Scale each kernel's rows and columns until they have the given sums.

    Sinkhorn alone takes thousands of sweeps when a prediction is good, because the plan is then nearly a
    permutation. A Newton step between short runs of POT's sweeps reaches the same fixed point in a few dozen.
    """
    unfinished = np.arange(len(plans))
    for _ in range(MAX_ROUNDS):
        a, b = rows[unfinished], columns[unfinished]
        plans[unfinished] = swept = bregman_projection_batch(plans[unfinished], a, b, max_iter=SWEEPS, tol=0)["T"]
        off = np.abs(swept.sum(axis=2) - a).max(axis=1) > TOLERANCE
        unfinished = unfinished[off]
        if not len(unfinished):
            return plans
        plans[unfinished] = _newton_step(swept[off], a[off], b[off])
    raise ArithmeticError(f"{len(unfinished)} transport problems did not converge")


def _newton_step(plans: np.ndarray, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """One bounded step on the rows' potentials, for plans whose columns have the right sums. It keeps those sums."""
    sums = plans.sum(axis=2)
    hessians = np.eye(plans.shape[1]) * (sums[..., None] + 1e-10) - (plans / columns[:, None]) @ plans.mT
    steps = np.linalg.solve(hessians, (rows - sums)[..., None])
    steps /= np.maximum(1, np.abs(steps).max(axis=1, keepdims=True) / MAX_NEWTON_STEP)
    plans = plans * np.exp(steps)
    return plans * (columns / plans.sum(axis=1))[:, None]
