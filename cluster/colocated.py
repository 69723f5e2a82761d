"""A learner rank of stage III, which can do the rollouts too. Then nothing that it has computed is computed again."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from contour_rl.cluster.member import Member
from contour_rl.data.records import Chunk, Group
from contour_rl.data.tally import Tally
from contour_rl.learner.config import LearnerConfig
from contour_rl.learner.grpo import Experience, Grpo
from contour_rl.learner.prefixes import KeptPrefixes
from contour_rl.policy.views import View, to_host
from contour_rl.rollout.worker import RolloutWorker


class KeptViews(NamedTuple):
    """It stands for a chunk's views, which stay on the rank's device. The same rank must learn from the chunk."""

    step: int
    first_slot: int


class ColocatedMember(Member):
    objective: Grpo

    def __init__(self, objective: Grpo, config: LearnerConfig, steps: int, rollouts: RolloutWorker) -> None:
        """`rollouts` samples from the objective's own policy."""
        super().__init__(objective, config, steps)
        self.rollouts = rollouts
        self._views: dict[KeptViews, list[View]] = {}
        self._prefixes = KeptPrefixes()

    def load(self, version: int) -> None:
        self.rollouts.version = version

    def roll_out(self, chunk: Chunk) -> tuple[list[Group], list[View] | KeptViews]:
        if chunk.step == 0:  # The probe before a run, which the first rank checks for all.
            groups, views = self._generate(chunk, keep_prefix=False)
            return groups, to_host(views)
        key = KeptViews(chunk.step, chunk.first_slot)
        is_next = chunk.step == self.rollouts.version + 1 and key not in self._views
        fits = self._prefixes.tokens + self.prompt_tokens(chunk.samples) < self.budget
        groups, self._views[key] = self._generate(chunk, keep_prefix=is_next and fits)
        return groups, key

    def update(self, step: int, batch: Sequence[tuple[Any, ...]]) -> Tally:
        chunks = [
            (groups, self._views.pop(views) if isinstance(views, KeptViews) else views, scores)
            for groups, views, scores in batch
        ]
        return super().update(step, chunks)

    def losses(self, items: Sequence[Experience], tally: Tally) -> Iterator[Tensor]:
        rest = list(items)
        for prefix, claimed in self._prefixes.claim(rest, self.budget, self._count_tokens):
            self.last_tokens = self._prefixes.tokens + sum(self._count_tokens(claimed))
            yield from self.objective.losses(claimed, tally, prefix)
            del prefix
        yield from super().losses(rest, tally)

    def free_memory(self) -> None:
        self._prefixes.clear()
        super().free_memory()

    def _generate(self, chunk: Chunk, *, keep_prefix: bool) -> tuple[list[Group], list[View]]:
        if keep_prefix or self._prefixes.tokens:
            try:
                with_gradients = keep_prefix and "vlim" not in self.objective.frozen(chunk.step)
                generated = self.rollouts.generate(chunk, with_gradients=with_gradients)
            except torch.OutOfMemoryError:
                self.last_tokens = self._prefixes.tokens + self.prompt_tokens(chunk.samples)
            else:
                if keep_prefix and generated.prefix is not None:
                    self._prefixes.add(generated.prefix)
                return generated.groups, generated.views
            self.halve_budget()
        return self.rollouts.generate_in_parts(chunk)

    def _count_tokens(self, items: Sequence[Experience]) -> tuple[int, int]:
        answers = sum(len(answer) for item in items for answer in set(item.answers))
        return self.prompt_tokens([item.sample for item in items]), answers
