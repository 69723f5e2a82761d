"""The DECT-GRPO loss: a clipped surrogate on the answer's tokens, and another on the contour's actions."""

import zlib
from collections.abc import Collection, Iterator, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from itertools import compress

import numpy as np
import torch
from torch import Tensor, nn

from contour_rl.data.answers import REFUSAL, Answer
from contour_rl.data.records import Failure, Group, Score
from contour_rl.data.sample import Sample
from contour_rl.data.stopwatch import lap
from contour_rl.data.tally import Tally
from contour_rl.learner.advantages import Advantages, advantages, reward_range
from contour_rl.learner.config import GrpoConfig
from contour_rl.learner.rules import Rule, dect
from contour_rl.policy.device import max_over_ranks, sum_over_ranks
from contour_rl.policy.model import Policy
from contour_rl.policy.packing import Query
from contour_rl.policy.readout import Readout, read_out, turns
from contour_rl.policy.transfer import upload
from contour_rl.policy.views import View
from contour_rl.policy.vlim import Prefix, Reading, TunedWeights

MAX_IMPORTANCE = 2.0
ScoredChunk = tuple[Sequence[Group], Sequence[View], Sequence[Score | Failure]]


@dataclass(frozen=True)
class Experience:
    group: Group
    view: View
    advantages: Advantages

    @property
    def sample(self) -> Sample:
        return self.group.sample

    @property
    def answers(self) -> list[Answer]:
        return [rollout.answer for rollout in self.group.rollouts]

    @property
    def prompt(self) -> tuple[str, str]:
        return self.view.photo_id, self.sample.expression


@dataclass(frozen=True)
class _Counted:
    """The decisions that a metric is a mean over. The host knows their number, so nothing is read from the GPU."""

    mask: Tensor
    count: int

    def log(self, name: str, values: Tensor, tally: Tally) -> None:
        tally.add_tensor(name, values.detach().where(self.mask, 0).sum(), self.count)


class Grpo:
    """Each branch is a mean over a rollout's decisions, then over all of the step's rollouts, skipped ones included."""

    def __init__(
        self,
        policy: Policy,
        config: GrpoConfig,
        temperature: float,
        action_noise: float,
        seed: int,
        rule: Rule = dect,
        held: Collection[str] = (),
    ) -> None:
        """The branches that are `held` get no advantages, and so no pass."""
        self.policy, self.config, self.temperature, self.action_noise = policy, config, temperature, action_noise
        self._rule, self._held, self._rollouts = rule, set(held), 0
        policy.add_adapter(seed)
        if config.reference == "initial":
            with torch.no_grad(), policy.autocast():
                self._reference = deepcopy(policy.vlim.tuned_weights())
        else:
            self._reference = TunedWeights(projector=policy.vlim.projector, lora=None)

    def branches(self) -> dict[str, list[nn.Parameter]]:
        return self.policy.branches()

    def frozen(self, step: int) -> set[str]:
        return self._held

    def reach(self, step: int) -> None:
        pass

    def prepare(self, step: int, batch: Sequence[ScoredChunk], tally: Tally) -> list[Experience]:
        """A group whose reward failed counts for nothing, not even in the mean."""
        device, items = self.policy.device, []
        scored = [(g, v, s) for chunk in batch for g, v, s in zip(*chunk, strict=True) if isinstance(s, Score)]
        scale = reward_range([score for *_, score in scored], lambda values: max_over_ranks(values, device))
        for group, view, score in scored:
            found = advantages(group, score, self.config.estimator, scale, self._rule)
            if "vlim" in self._held:
                found = replace(found, tokens=[0 * tokens for tokens in found.tokens])
            if "head" in self._held:
                found = replace(found, actions=0 * found.actions)
            items.append(Experience(group, view, found))
            _describe(items[-1], step, len(self.policy.vlim.routed_blocks), tally)
        self._rollouts = sum_over_ranks(sum(len(item.group.rollouts) for item in items), device)
        return [item for item in items if item.advantages.teach_grounding or item.advantages.teach_contours]

    def losses(self, items: Sequence[Experience], tally: Tally, prefix: Prefix | None = None) -> Iterator[Tensor]:
        """No gradient passes between the branches, so their activations are never in memory together.

        A `prefix` is a pass over the items' prompts with the current weights, which then need not be made again.
        """
        policy = self.policy
        views = {key: view.to(policy.device) for key, view in {item.view.photo_id: item.view for item in items}.items()}
        queries = [Query(views[item.view.photo_id], item.sample.expression, item.answers) for item in items]
        grounding = any(item.advantages.teach_grounding for item in items)
        reference = self._reference_log_probs(queries) if grounding and self.config.kl else None
        lap("reference")
        with policy.autocast(), torch.set_grad_enabled(grounding):
            if prefix is None:
                reading = policy.vlim(queries, self.temperature)
            else:
                reading = policy.vlim.read_answers(prefix, queries, self.temperature)
        taught = [item.advantages.teach_contours for item in items]
        readouts = [(turn, read_out(policy.vlim, reading, turn)) for turn in turns(policy.vlim, reading, taught)]
        if grounding:
            yield self._grounding(items, reading, reference, tally) / self._rollouts
        lap("tokens")
        for turn, readout in readouts:
            yield self._contours(list(compress(items, turn)), readout, tally) / self._rollouts
        lap("actions")

    def _grounding(
        self, items: Sequence[Experience], reading: Reading, reference: Tensor | None, tally: Tally
    ) -> Tensor:
        rollouts = [rollout for item in items for rollout in item.group.rollouts]
        by_rollout = [tokens for item in items for tokens in item.advantages.tokens]
        shares = [np.full(len(tokens), tokens.any() / len(tokens)) for tokens in by_rollout]
        advantage, share, old, engine = self._upload(
            by_rollout, shares, [r.log_probs for r in rollouts], [r.engine_log_probs for r in rollouts]
        )
        importance = (old - engine).exp().clamp(max=MAX_IMPORTANCE)
        counted = _Counted(mask=share > 0, count=sum(len(tokens) for tokens in by_rollout if tokens.any()))
        counted.log("tokens/importance", importance, tally)
        losses = importance * self._surrogate("tokens", reading.log_probs - old, advantage, counted, tally)
        if reference is not None:
            gap = reference - reading.log_probs
            kl = gap.exp() - gap - 1
            counted.log("tokens/kl", kl, tally)
            losses = losses + self.config.kl * kl
        return (share * losses).sum()

    @torch.no_grad()
    def _reference_log_probs(self, queries: Sequence[Query]) -> Tensor:
        with self.policy.autocast():
            return self.policy.vlim(queries, self.temperature, self._reference).log_probs

    def _contours(self, items: Sequence[Experience], readout: Readout, tally: Tally) -> Tensor:
        """Replay. The routes, the actions and so the past rings are fixed. Features and means are computed anew."""
        played = [item.group.contours for item in items]
        counts = np.concatenate([contours.vertex_counts for contours in played])
        longest, head = counts.max(), self.policy.contour
        actions, routes, old, advantage = self._upload(
            [contours.actions[:, :, :longest] for contours in played],
            [contours.routes for contours in played],
            [contours.log_probs[:, :, :longest] for contours in played],
            [item.advantages.actions[:, None, :longest, None] for item in items],
        )
        with self.policy.autocast():
            scene = head.observe(readout, torch.from_numpy(counts))
            evolution = head.evolve(scene, actions=actions, routes=routes.long())
        real = scene.rings.real[:, None, :, None]
        counted = _Counted(mask=real, count=int(counts.sum()) * head.config.cycles * head.config.chunk)
        log_ratio = (evolution.log_probs(self.action_noise) - old).where(real, 0)
        losses = self._surrogate("actions", log_ratio, advantage, counted, tally).mean(dim=(1, 3)).sum(dim=1)
        vertices_in_rollout = (scene.rings.counts[readout.siblings] * (readout.siblings >= 0)).sum(dim=1)
        return (losses / vertices_in_rollout).sum()

    def _surrogate(self, name: str, log_ratio: Tensor, advantage: Tensor, counted: _Counted, tally: Tally) -> Tensor:
        ratio = log_ratio.exp()
        free, held = ratio * advantage, ratio.clamp(1 - self.config.clip, 1 + self.config.clip) * advantage
        counted.log(f"{name}/ratio", ratio, tally)
        counted.log(f"{name}/clip_rate", (held < free).float(), tally)
        return -torch.minimum(free, held)

    def _upload(self, *lists: Sequence[np.ndarray]) -> list[Tensor]:
        """Each list of arrays as one tensor in fp32."""
        return upload(self.policy.device, *(np.concatenate(arrays, dtype=np.float32) for arrays in lists))


def _describe(item: Experience, step: int, blocks: int, tally: Tally) -> None:
    sampled = [rollout for rollout in item.group.rollouts if not rollout.injected]
    gaps = np.concatenate([np.abs(rollout.log_probs - rollout.engine_log_probs) for rollout in sampled])
    tally.add("rollout/staleness", step - 1 - item.group.version)
    tally.add("rollout/boxes", len(item.group.contours.vertex_counts), len(sampled))
    tally.add("batch/checksum", zlib.crc32(item.sample.id.encode()))
    routes = item.group.contours.routes.ravel()
    for block, count in enumerate(np.bincount(routes, minlength=blocks).tolist()):
        tally.add(f"routing/candidate_{block}", count, len(routes))
    tally.add("rollout/refusal_rate", sum(rollout.answer == REFUSAL for rollout in sampled), len(sampled))
    tally.add("rollout/engine_mismatch", gaps.sum(), len(gaps))
    tally.add("signal/grounding", item.advantages.teach_grounding)
    tally.add("signal/contours", item.advantages.teach_contours)
