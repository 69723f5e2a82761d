"""From a group's rewards and credits, through an advantage rule, to an advantage for every decision."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from contour_rl.data.answers import BOX_LENGTH, decisions
from contour_rl.data.errors import UserError
from contour_rl.data.records import Estimator, Group, Score
from contour_rl.learner.rules import Rule, ScoredGroup, action_advantages, dect

RESIDUE = 1e-4
"""A user's reward that varies by less than this share of its size is taken to be constant."""


@dataclass(frozen=True)
class Advantages:
    tokens: list[np.ndarray]
    """By rollout, one for each decision of its answer."""
    actions: np.ndarray
    """[instances, vertices], zero on padding. A vertex's actions share it over all steps."""

    @property
    def teach_grounding(self) -> bool:
        return any(tokens.any() for tokens in self.tokens)

    @property
    def teach_contours(self) -> bool:
        return bool(self.actions.any())


def reward_range(scores: Sequence[Score], largest: Callable[[list[float]], list[float]] = list) -> float:
    """That of built-in terms is known. That of users' is taken from the step, whose other parts `largest` adds."""
    users = np.concatenate([np.zeros(0), *(score.from_users for score in scores)])
    known = max((score.known_range for score in scores), default=0.0)
    high, minus_low, known = largest([users.max(initial=-np.inf), -users.min(initial=np.inf), known])
    return known + max(high + minus_low, RESIDUE * max(high, minus_low), 1e-30)


def advantages(group: Group, score: Score, estimator: Estimator, scale: float = 1.0, rule: Rule = dect) -> Advantages:
    # A decision belongs to the box that it adds or places. To refuse or to stop belongs to none.
    owners = [decisions(rollout.answer) // BOX_LENGTH for rollout in group.rollouts]
    spans, counts = group.spans, group.contours.vertex_counts
    per_box = [np.bincount(own)[: span.stop - span.start] for own, span in zip(owners, spans, strict=True)]
    real = np.arange(group.contours.calm.shape[1]) < counts[:, None]
    fields = score.rewards, score.credits, score.gains, score.counted, spans, np.concatenate(per_box), real
    scored = ScoredGroup(*fields, bool(group.sample.targets), estimator, scale)

    said = rule(scored)
    parts: list[Any] = [*said] if isinstance(said, tuple) else [said]
    overall, by_box, actions = [*parts, None, None][:3]
    overall = _checked(overall, score.rewards.shape)
    by_box = overall.repeat(list(map(len, per_box))) if by_box is None else _checked(by_box, counts.shape)
    actions = action_advantages(scored, by_box) if actions is None else _checked(actions, real.shape)
    tokens = [
        np.append(by_box[span], advantage)[own] for span, advantage, own in zip(spans, overall, owners, strict=True)
    ]
    return Advantages(tokens, actions * real)


def _checked(values: object, shape: tuple[int, ...]) -> np.ndarray:
    array = np.asarray(values, dtype=float)
    if array.shape != shape or not np.isfinite(array).all():
        raise UserError(f"grpo.advantage must give finite numbers of the shape {shape}, and gave {values!r:.80}")
    return array
