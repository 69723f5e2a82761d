"""A learner rank with the duties that a run adds. It always has the newest weights, so it also measures them."""

from collections.abc import Sequence

from contour_rl.data.records import Group, Prediction
from contour_rl.data.sample import Sample
from contour_rl.evaluation.worker import Evaluator
from contour_rl.learner.agreement import check_agreement
from contour_rl.learner.worker import Learner
from contour_rl.policy.inference import predict
from contour_rl.policy.views import View


class Member(Learner, Evaluator):
    def predict(self, samples: Sequence[Sample]) -> list[Prediction]:
        return predict(self.policy, samples)

    def check(self, groups: Sequence[Group], views: Sequence[View], temperature: float, worker: str) -> float:
        return check_agreement(self.policy, groups, views, temperature, worker)
