"""An evaluation worker."""

from collections.abc import Sequence
from dataclasses import replace

from contour_rl.data.records import Prediction
from contour_rl.data.sample import Sample
from contour_rl.evaluation.metrics import Outcome, judge
from contour_rl.policy.inference import predict
from contour_rl.policy.model import Policy


class Evaluator:
    def __init__(self, policy: Policy) -> None:
        self.policy = policy

    def judge(self, samples: Sequence[Sample], true_boxes: bool) -> list[tuple[Prediction, Outcome]]:
        """What only pictures need stays here."""
        found = zip(samples, predict(self.policy, samples, true_boxes=true_boxes), strict=True)
        return [
            (replace(prediction, paths=[], evidence=None), judge(sample, prediction)) for sample, prediction in found
        ]
