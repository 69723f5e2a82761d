"""A reward worker with the duty that a run adds: it tells the driver the little that the driver must know."""

from collections.abc import Sequence

from contour_rl.data.records import Failure, Group, Report, Score
from contour_rl.data.tally import Tally
from contour_rl.monitor.rollouts import to_table
from contour_rl.reward.spec import Reward
from contour_rl.reward.worker import RewardWorker

LOGGED_SLOTS = 16
"""Of each step. Slots are drawn at random, so these are a fair sample."""


class Scorer(RewardWorker):
    def serve(
        self, groups: Sequence[Group], reward: Reward, step: int, first_slot: int
    ) -> tuple[list[Score | Failure], Report]:
        scores, tally = self.score(groups, reward), Tally()
        scored = [
            (slot, g, s)
            for slot, (g, s) in enumerate(zip(groups, scores, strict=True), first_slot)
            if isinstance(s, Score)
        ]
        for _, group, score in scored:
            sampled = [not rollout.injected for rollout in group.rollouts]
            tally.add("reward/mean", score.rewards[sampled].sum(), sum(sampled))
            for label, total in zip(reward.labels, score.terms[sampled].sum(axis=0), strict=True):
                tally.add(f"reward_terms/{label}", total, sum(sampled))
        failures = [score for score in scores if isinstance(score, Failure)]
        tally.add("reward/failed", len(failures), len(scores))
        tokens = sum(len(rollout.answer) for group in groups for rollout in group.rollouts if not rollout.injected)
        logged = to_table(step, (one for one in scored if one[0] < LOGGED_SLOTS), reward.labels)
        return scores, Report(tally, failures, tokens, logged)
