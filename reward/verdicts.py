"""What a reward function says of a rollout, once it has been checked."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from contour_rl.data.errors import UserError
from contour_rl.reward.view import RolloutView


@dataclass(frozen=True)
class Verdict:
    """A score, perhaps with credits. Or pairwise qualities, from which the transport makes both."""

    score: float = 0.0
    credits: np.ndarray | None = None
    qualities: np.ndarray | None = None


def ask(function: Callable[[RolloutView], Any], rollout: RolloutView) -> Verdict:
    said, shape = function(rollout), (len(rollout.boxes), len(rollout.target_rles))
    if isinstance(said, tuple) and len(said) == 2:
        score, credits = _numbers(said[0]), None if said[1] is None else _numbers(said[1])
        if score.ndim or (credits is not None and credits.shape != shape[:1]):
            raise UserError(f"it must return a score and {shape[0]} credits, one an instance, not {said!r:.80}")
        return Verdict(float(score), credits)
    if not (numbers := _numbers(said)).ndim:
        return Verdict(float(numbers))
    if numbers.shape != shape and (numbers.size or all(shape)):
        raise UserError(
            f"it returned an array of {numbers.shape}: give a score, (score, credits), or {shape} qualities"
        )
    if ((numbers < 0) | (numbers > 1 + 1e-6)).any():
        raise UserError("pairwise qualities must be between 0 and 1, where the dustbin is")
    return Verdict(qualities=numbers.reshape(shape))


def _numbers(said: Any) -> np.ndarray:
    try:
        numbers = np.array(said.tolist() if hasattr(said, "tolist") else said)
    except ValueError:
        numbers = np.array(None)
    if numbers.dtype.kind not in "biuf" or not np.isfinite(numbers).all():
        raise UserError(f"it returned {said!r:.80}, and a reward must be made of finite numbers")
    return numbers.astype(float)
