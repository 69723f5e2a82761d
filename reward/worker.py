"""The reward service: it asks each term about each rollout, and solves all of a chunk's transports in one batch."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from contour_rl.data import masks
from contour_rl.data.records import Estimator, Failure, Group, Score
from contour_rl.reward import builtin, transport
from contour_rl.reward.child import Child, Verdicts
from contour_rl.reward.code import Code
from contour_rl.reward.config import ScoringConfig
from contour_rl.reward.gains import instance_gains, vertex_gains
from contour_rl.reward.spec import NO_VERIFIER, VSCV, Reward
from contour_rl.reward.transport import Transport
from contour_rl.reward.verdicts import Verdict, ask
from contour_rl.reward.view import RolloutView, views_of

DECT = Reward()


class RewardWorker:
    def __init__(self, config: ScoringConfig, estimator: Estimator) -> None:
        self.config, self.estimator = config, estimator
        self._children: dict[Reward, Child] = {}

    def score(self, groups: Sequence[Group], reward: Reward = DECT) -> list[Score | Failure]:
        """A group on which any term fails has no score."""
        for old in self._children.keys() - {reward}:
            self._children.pop(old).close()
        return self._score(groups, reward)

    def trial(self, groups: Sequence[Group], reward: Reward) -> list[Score | Failure]:
        """Stop at the first failure. The reward in use stays set up."""
        scores: list[Score | Failure] = []
        for group in groups:
            scores += self._score([group], reward)
            if isinstance(scores[-1], Failure):
                break
        return scores

    def close(self) -> None:
        while self._children:
            self._children.popitem()[1].close()

    def _score(self, groups: Sequence[Group], reward: Reward) -> list[Score | Failure]:
        views = [views_of(group, *self._rings(group)) for group in groups]
        asked = [self._ask(group, own, reward) for group, own in zip(groups, views, strict=True)]
        answered = [verdicts for verdicts in asked if not isinstance(verdicts, Failure)]
        solved = [
            self._solve(term, [verdict for verdicts in answered for verdict in verdicts[index][0]])
            for index, term in enumerate(reward.terms)
        ]
        return [
            verdicts if isinstance(verdicts, Failure) else self._combine(group, own[0], reward, verdicts, solved)
            for group, own, verdicts in zip(groups, views, asked, strict=True)
        ]

    def _rings(self, group: Group) -> list[np.ndarray]:
        """The contours that are rewarded, and any that are compared with them."""
        return [group.contours.sampled] if self.estimator == "shared" else [group.contours.calm, group.contours.sampled]

    def _by_vertex(self, term: Code) -> bool:
        return self.estimator == "vertex" and not term.where and builtin.FUNCTIONS.get(term.name) is builtin.mask_iou

    def _ask(self, group: Group, views: list[list[RolloutView]], reward: Reward) -> Verdicts | Failure:
        if VSCV in reward.terms and not self.config.verifier:
            return Failure("vscv", NO_VERIFIER, in_set_up=True)
        theirs: Verdicts | Failure = []
        if users := [term for term in reward.terms if term.where]:
            child = self._children.setdefault(reward, Child(users, self.config.timeout_seconds))
            theirs = child.ask(group.without_actions(), self._rings(group))
        if isinstance(theirs, Failure):
            return theirs
        return [theirs.pop(0) if term.where else self._ask_built_in(term, views) for term in reward.terms]

    def _ask_built_in(self, term: Code, views: list[list[RolloutView]]) -> list[list[Verdict]]:
        """Gains by vertex need no masks of the sampled contours."""
        function = self._verifier if term == VSCV else builtin.FUNCTIONS[term.name]
        return [[ask(function, view) for view in own] for own in (views[:1] if self._by_vertex(term) else views)]

    @cached_property
    def _verifier(self) -> Callable[[RolloutView], Any]:
        from contour_rl.reward.verifier import Vscv  # Nothing else here needs torch.

        return Vscv(str(self.config.verifier), None if self.config.use_gpu else "cpu")

    def _solve(self, term: Code, verdicts: Sequence[Verdict]) -> Iterator[Transport]:
        """For those that are pairwise qualities."""
        qualities = [verdict.qualities for verdict in verdicts if verdict.qualities is not None]
        if str(term) == "hungarian":
            return map(transport.hungarian_credits, qualities)
        dustbin = None if str(term) == "dect_no_dustbin" else self.config.dustbin
        return iter(transport.dustbin_credits(qualities, self.config.epsilon, dustbin))

    def _combine(
        self,
        group: Group,
        views: list[RolloutView],
        reward: Reward,
        verdicts: Verdicts,
        solved: list[Iterator[Transport]],
    ) -> Score:
        """Credits and gains are on the scale of a score: a rollout's is about the mean of its instances'."""
        ious = np.concatenate([view.ious for view in views])
        terms, credits, gains = np.zeros((len(views), len(reward.terms))), np.zeros(len(ious)), np.zeros((len(ious), 1))
        plans, spans = np.zeros((len(reward.terms), *ious.shape)), group.spans
        for index, (weight, (rewarded, *compared)) in enumerate(zip(reward.weights, verdicts, strict=True)):
            for number, (verdict, span) in enumerate(zip(rewarded, spans, strict=True)):
                if verdict.qualities is not None:
                    found = next(solved[index])
                    verdict = replace(verdict, score=found.reward, credits=found.credits)
                    plans[index, span] = found.plan
                terms[number, index] = verdict.score
                credits[span] += 0 if verdict.credits is None else weight * verdict.credits
                if compared:
                    gains[span, 0] += weight * instance_gains(verdict, compared[0][number], plans[index, span])
        counted = (ious.sum(axis=1) > 0) | (gains[:, 0] != 0)
        weights, users = np.array(reward.weights), np.array([bool(term.where) for term in reward.terms])
        if any(by_vertex := list(map(self._by_vertex, reward.terms))):
            areas = np.array([masks.area(mask) for view in views for mask in view.rles])
            gains = gains + vertex_gains(group, np.tensordot(weights * by_vertex, plans, 1), ious, areas)
        plan = next((own for own in plans if own.any()), plans[0])
        known_range = float(np.abs(weights[~users]).sum())
        return Score(terms @ weights, credits, counted, gains, terms, plan, known_range, terms @ (weights * users))
