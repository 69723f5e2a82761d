"""The term `vscv`: how well a trained SSVG verifier finds the expression's subject in each box."""

import numpy as np
import torch

from contour_rl.data import syntax
from contour_rl.policy import direct
from contour_rl.policy.checkpoint import load_for_inference
from contour_rl.policy.packing import Query
from contour_rl.reward.view import RolloutView


class Vscv:
    def __init__(self, checkpoint: str, device: str | None) -> None:
        self._policy = load_for_inference(checkpoint, device)
        self._read: tuple[str, str] | None = None

    @torch.no_grad()
    def __call__(self, rollout: RolloutView) -> tuple[float, np.ndarray]:
        """A credit is the cosine, cut off at 0. There is no box to verify where the rollout or the truth has none."""
        if not len(rollout.boxes) or not rollout.target_rles:
            return float(len(rollout.boxes) == len(rollout.target_rles)), np.zeros(len(rollout.boxes))
        if self._read != (rollout.id, rollout.expression):  # A group's rollouts come one after another.
            with self._policy.autocast():
                (view,) = self._policy.vlim.view({rollout.id: lambda: rollout.photo}).values()
                self._reading = self._policy.vlim([Query(view, rollout.expression)])
            self._read = rollout.id, rollout.expression
        (parse,) = syntax.parse([rollout.expression])
        credits = direct.verify(self._policy, self._reading, parse, rollout.boxes / np.tile(rollout.size, 2)).clip(0, 1)
        return float(credits.sum()) / max(len(credits), len(rollout.target_rles)), credits  # Or dropping one would pay.
