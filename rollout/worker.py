"""A rollout worker: from samples to groups of answers and contours."""

import logging
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import compress

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from contour_rl.data.answers import REFUSAL, decisions
from contour_rl.data.records import Chunk, Contours, Group, Rollout
from contour_rl.data.seeds import stream
from contour_rl.data.stopwatch import lap
from contour_rl.policy.decoder import Decoded
from contour_rl.policy.inspection import Inspectable
from contour_rl.policy.model import Policy
from contour_rl.policy.packing import Query
from contour_rl.policy.readout import box_counts, read_out, turns
from contour_rl.policy.sync import FlatWeights, WeightShards
from contour_rl.policy.transfer import download
from contour_rl.policy.views import View, to_host
from contour_rl.policy.vlim import Prefix, Reading
from contour_rl.rollout.config import RolloutConfig
from contour_rl.rollout.engines import Engine

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Generated:
    groups: list[Group]
    views: list[View]
    """One for each group, on the worker's device."""
    prefix: Prefix | None


class RolloutWorker(Inspectable):
    def __init__(self, policy: Policy, engine: Engine, config: RolloutConfig, seed: int) -> None:
        self.policy, self.engine, self.config, self.seed = policy, engine, config, seed
        self.version = 0
        self._groups_at_once = sys.maxsize
        self._weight_shards = cache(partial(WeightShards, policy))

    def load(self, version: int, *shards: FlatWeights) -> None:
        self._weight_shards(len(shards)).load(shards)
        self.engine.refresh()
        self.version = version

    def roll_out(self, chunk: Chunk) -> tuple[list[Group], list[View]]:
        """A group and a view for each sample. Every draw is a function of the seed, the step and the slot."""
        groups, views = self.generate_in_parts(chunk)
        views = to_host(views)
        lap("contours")
        return groups, views

    def generate_in_parts(self, chunk: Chunk) -> tuple[list[Group], list[View]]:
        """The whole chunk at once, until that has run out of memory. Each time that it does, the parts are halved."""
        groups: list[Group] = []
        views: list[View] = []
        freed = False
        while len(groups) < len(chunk.samples):
            samples = chunk.samples[len(groups) : len(groups) + self._groups_at_once]
            try:
                generated = self.generate(Chunk(chunk.step, chunk.first_slot + len(groups), samples))
            except torch.OutOfMemoryError:
                if freed and len(samples) == 1:
                    raise
            else:
                groups += generated.groups
                views += generated.views
                del generated
                continue
            self._groups_at_once = max(1, len(samples) // 2)
            logger.warning("The GPU ran out of memory. Rolling out %d groups at a time.", self._groups_at_once)
            self.policy.free_memory()
            freed = True
        return groups, views

    @torch.no_grad()
    def generate(self, chunk: Chunk, *, with_gradients: bool = False) -> Generated:
        """`with_gradients`, the pass over the prompts keeps its activations, so that an update can go on from it."""
        vlim, samples = self.policy.vlim, chunk.samples
        rngs = [stream("rollout", self.seed, chunk.step, chunk.first_slot + index) for index in range(len(samples))]
        with self.policy.autocast():
            views = vlim.look([sample.photo for sample in samples])
            queries = [Query(view, sample.expression) for view, sample in zip(views, samples, strict=True)]
            with torch.set_grad_enabled(with_gradients):
                drawn = self.engine.sample(queries, [int(rng.integers(2**62)) for rng in rngs])
            kept = [
                group if sample.targets else _with_refusal(group)
                for group, sample in zip(drawn.groups, samples, strict=True)
            ]
            answers = [[REFUSAL if one is None else one.answer for one in group] for group in kept]
            queries = [replace(query, answers=own) for query, own in zip(queries, answers, strict=True)]
            reading = drawn.read(queries)
            lap("sampling")
            contours = [own for wanted in turns(vlim, reading) for own in self._evolve(reading, wanted, rngs)]
        lengths = [len(decisions(answer)) for own in answers for answer in own]
        log_probs = iter(np.split(reading.log_probs.cpu().numpy(), np.cumsum(lengths)))
        groups = [
            Group(sample, self.version, [_rollout(one, next(log_probs)) for one in group], own)
            for sample, group, own in zip(samples, kept, contours, strict=True)
        ]
        lap("contours")
        return Generated(groups=groups, views=views, prefix=drawn.prefix)

    def _evolve(self, reading: Reading, wanted: np.ndarray, rngs: Sequence[np.random.Generator]) -> list[Contours]:
        head, sizes = self.policy.contour, self.policy.config.contour
        counts, rngs = box_counts(reading)[wanted], list(compress(rngs, wanted))
        shape = (sizes.cycles, sizes.max_vertices, sizes.chunk, 2)
        if not any(counts):
            return [Contours.empty(sizes.cycles, sizes.max_vertices, sizes.chunk, sizes.layers)] * len(counts)
        draws = [rng.standard_normal((count, *shape), np.float32) for rng, count in zip(rngs, counts, strict=True)]
        noise = self.config.action_noise * torch.from_numpy(np.concatenate(draws)).to(
            self.policy.device, non_blocking=True
        )

        scene = head.observe(read_out(self.policy.vlim, reading, wanted))
        longest = len(scene.rings.index)
        calm = head.evolve(scene)
        sampled = head.evolve(scene, noise=noise[:, :, :longest], calm=calm)

        def padded(values: Tensor, vertex_axis: int) -> Tensor:
            return F.pad(values, (0, 0) * (values.dim() - 1 - vertex_axis) + (0, sizes.max_vertices - longest))

        fields = (
            scene.rings.counts,
            padded(sampled.actions, 2),
            padded(sampled.log_probs(self.config.action_noise), 2),
            sampled.routes,
            padded(scene.rings.to_photo(sampled.path[:, -1]), 1),
            padded(scene.rings.to_photo(calm.path[:, -1]), 1),
        )
        by_group = (np.split(field.numpy(), np.cumsum(counts)[:-1]) for field in download(*fields))
        return [Contours(*own) for own in zip(*by_group, strict=True)]


def _with_refusal(group: Sequence[Decoded]) -> Sequence[Decoded | None]:
    """If nothing refused, the last answer makes way for a refusal, marked None. Otherwise there would be no signal."""
    return group if any(one.answer == REFUSAL for one in group) else [*group[:-1], None]


def _rollout(decoded: Decoded | None, log_probs: np.ndarray) -> Rollout:
    if decoded is None:
        return Rollout(REFUSAL, log_probs, log_probs, injected=True)
    return Rollout(decoded.answer, log_probs, decoded.log_probs)
