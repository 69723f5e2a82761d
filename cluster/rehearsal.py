"""What a reward makes of a run's logged rollouts, and of policies that have learned nothing."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from PIL import Image

from contour_rl.data.answers import MAX_BOXES, to_boxes
from contour_rl.data.errors import UserError
from contour_rl.data.records import Failure, Group, Score
from contour_rl.data.store import Dataset
from contour_rl.learner.advantages import advantages, reward_range
from contour_rl.learner.rules import REWARD_FLOOR
from contour_rl.monitor.pictures import disagreement_sheet
from contour_rl.monitor.rollouts import Row, made_of, to_groups
from contour_rl.reward.spec import Reward
from contour_rl.reward.worker import RewardWorker

QUANTILES = {"lowest": 0, "lower quartile": 0.25, "median": 0.5, "upper quartile": 0.75, "highest": 1}
SHOWN = 6
HOPELESS = 4
"""A reward that fails on this many of the first groups, and on no fewer, is not tried on the rest."""
TURNS = np.linspace(0, 2 * np.pi, 64, endpoint=False)
WHOLE_PHOTO = (0.5 + np.stack([np.cos(TURNS), np.sin(TURNS)], axis=1)).clip(0, 1)


class Rehearsal:
    def __init__(self, worker: RewardWorker, reward: Reward, logged: Sequence[list[Row]], dataset: Dataset) -> None:
        self._worker, self._reward = worker, reward
        groups = to_groups(logged, dataset)
        results = worker.score(groups[:HOPELESS], reward)
        if not any(isinstance(result, Score) for result in results):
            raise UserError(next(result.text for result in results if isinstance(result, Failure)))
        results += worker.score(groups[HOPELESS:], reward)
        self.failures = [result for result in results if isinstance(result, Failure)]
        self._cases = [(r, g, s) for r, g, s in zip(logged, groups, results, strict=True) if isinstance(s, Score)]
        self.old = [np.array([row["reward"] for row in rows]) for rows, _, _ in self._cases]
        self.new = [score.rewards for _, _, score in self._cases]

    def figures(self) -> dict[str, Any]:
        scale = reward_range([score for *_, score in self._cases])
        taught = [advantages(group, score, self._worker.estimator, scale) for _, group, score in self._cases]
        old_floor = REWARD_FLOOR * np.ptp(np.concatenate(self.old))
        taus = [tau for tau in map(_kendall, self.old, self.new) if tau is not None]
        return {
            "groups": len(self._cases),
            "failed_groups": len(self.failures),
            "steps": [self._cases[index][0][0]["step"] for index in (0, -1)],
            "logged": _spread(self.old) | {"grounding signal": np.mean([own.std() > old_floor for own in self.old])},
            "new": _spread(self.new)
            | {"grounding signal": np.mean([own.teach_grounding for own in taught])}
            | {"contour signal": np.mean([own.teach_contours for own in taught])},
            "rank_agreement": float(np.mean(taus)) if taus else None,
            "degenerate": self._degenerate(),
        }

    def disagreements(self) -> Image.Image | None:
        """From each group, the pair of rollouts whose order the new reward most firmly reverses, or breaks a tie of."""
        spans = [max(np.ptp(np.concatenate(side)), 1e-30) for side in (self.old, self.new)]
        pairs = []
        for (rows, group, _), old, new in zip(self._cases, self.old, self.new, strict=True):
            before, after = (np.subtract.outer(own, own) / span for own, span in zip((old, new), spans, strict=True))
            reversal = np.where((before >= 0) & (after <= 0), before - after, 0)
            first, second = np.unravel_index(reversal.argmax(), reversal.shape)
            if reversal.max() > 1e-3:
                pairs.append((reversal.max(), group.sample, [(rows[index], new[index]) for index in (first, second)]))
        pairs.sort(key=lambda pair: -pair[0])
        return disagreement_sheet([pair[1:] for pair in pairs[:SHOWN]]) if pairs else None

    def _degenerate(self) -> dict[str, float | None]:
        earned: dict[str, float | None] = {}
        policies = {"no target, always": _refusing, "one box over the whole photo": _covering}
        for name, policy in (policies | {f"its first box {MAX_BOXES} times": _repeating}).items():
            results = self._worker.score([policy(group) for _, group, _ in self._cases], self._reward)
            rewards = [result.rewards[0] for result in results if isinstance(result, Score)]
            earned[name] = float(np.mean(rewards)) if rewards else None
        return earned


def _refusing(group: Group) -> Group:
    return made_of(group.sample, [np.zeros((0, 4))], [], [], [False])


def _covering(group: Group) -> Group:
    return made_of(group.sample, [np.array([[0.0, 0, 1, 1]])], [WHOLE_PHOTO], [WHOLE_PHOTO], [False])


def _repeating(group: Group) -> Group:
    if not len(group.contours.calm):
        return _refusing(group)
    box = np.concatenate([to_boxes(rollout.answer) for rollout in group.rollouts])[:1]
    rings = [group.contours.calm[0, : group.contours.vertex_counts[0]]] * MAX_BOXES
    return made_of(group.sample, [box.repeat(MAX_BOXES, axis=0)], rings, rings, [False])


def _spread(groups: Sequence[np.ndarray]) -> dict[str, Any]:
    values = np.concatenate(groups)
    return {"mean": values.mean(), **{name: np.quantile(values, share) for name, share in QUANTILES.items()}}


def _kendall(first: np.ndarray, second: np.ndarray) -> float | None:
    """Tau-b, where differences that are only rounding are ties. scipy's takes a second to import."""
    a, b = (np.sign((np.subtract.outer(own, own) / (np.abs(own).max() or 1)).round(7)) for own in (first, second))
    return float((a * b).sum() / np.sqrt(np.abs(a).sum() * np.abs(b).sum())) if a.any() and b.any() else None
