"""A learner rank with the duties that a run adds. It always has the newest weights, so it also measures them."""

from collections.abc import Sequence

import torch
import torch.distributed as dist

from contour_rl.data.records import Group, Prediction
from contour_rl.data.sample import Sample
from contour_rl.evaluation.worker import Evaluator
from contour_rl.learner.agreement import check_agreement
from contour_rl.learner.worker import Learner
from contour_rl.policy.device import sum_over_ranks
from contour_rl.policy.inference import predict
from contour_rl.policy.inspection import Inspectable, fingerprint
from contour_rl.policy.views import View


class Member(Learner, Evaluator, Inspectable):
    def predict(self, samples: Sequence[Sample]) -> list[Prediction]:
        return predict(self.policy, samples)

    def check(self, groups: Sequence[Group], views: Sequence[View], temperature: float, worker: str) -> float:
        return check_agreement(self.policy, groups, views, temperature, worker)

    def sum_of_ranks(self) -> int:
        return sum_over_ranks(dist.get_rank() + 1, self.policy.device)

    def state_fingerprint(self) -> str:
        return fingerprint(self.engine.state())

    def forget(self) -> None:
        """So that a restore has something to prove."""
        self.engine.restore({name: torch.zeros_like(tensor) for name, tensor in self.engine.state().items()})
