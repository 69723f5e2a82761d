"""The check, before the first step, that each rollout worker samples from the learner's policy."""

from collections.abc import Sequence

import numpy as np
import torch

from contour_rl.data.errors import UserError
from contour_rl.data.records import Group
from contour_rl.policy.model import Policy
from contour_rl.policy.packing import Query
from contour_rl.policy.views import View

TOLERANCES = {torch.float32: 0.005, torch.bfloat16: 0.15}
"""On the mean absolute difference of a decision's log-prob."""


@torch.no_grad()
def check_agreement(
    policy: Policy, groups: Sequence[Group], views: Sequence[View], temperature: float, worker: str
) -> float:
    """The gap between the engine and the learner. One that numerics can't explain stops the run."""
    queries = [
        Query(view.to(policy.device), group.sample.expression, [r.answer for r in group.rollouts if not r.injected])
        for group, view in zip(groups, views, strict=True)
    ]
    rollouts = [rollout for group in groups for rollout in group.rollouts if not rollout.injected]
    engine = np.concatenate([rollout.engine_log_probs for rollout in rollouts])
    own = np.concatenate([rollout.log_probs for rollout in rollouts])
    with policy.autocast():
        learner, untempered = (policy.vlim(queries, t).log_probs.cpu().numpy() for t in (temperature, 1.0))
    gap, own_gap, untempered_gap = (
        float(np.abs(a - b).mean()) for a, b in ((engine, learner), (own, learner), (engine, untempered))
    )
    tolerance = TOLERANCES[policy.dtype]
    # In bf16 the tolerance is too wide to show this fault, so the two explanations are compared.
    untempered_fits = untempered_gap < gap / 2
    if gap <= tolerance and own_gap <= tolerance and not untempered_fits:
        return gap
    if untempered_fits:
        cause = "its engine leaves the temperature out"
    elif not own_gap <= tolerance:
        cause = "its weights are not the learner's"
    else:
        cause = "its weights are right, so its engine has another adapter or grammar; try rollout.engine=torch"
    raise UserError(f"the log-probs of {worker} are {max(gap, own_gap):.3f} from the learner's on average: {cause}")
