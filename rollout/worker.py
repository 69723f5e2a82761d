"""A rollout worker: from samples to groups of answers and contours."""

from collections.abc import Sequence
from dataclasses import replace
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
from contour_rl.policy.model import Policy, Weights
from contour_rl.policy.packing import Query
from contour_rl.policy.readout import box_counts, read_out, turns
from contour_rl.policy.views import View
from contour_rl.policy.vlim import Reading
from contour_rl.rollout.config import RolloutConfig
from contour_rl.rollout.engines import Engine


class RolloutWorker(Inspectable):
    def __init__(self, policy: Policy, engine: Engine, config: RolloutConfig, seed: int) -> None:
        self.policy, self.engine, self.config, self.seed = policy, engine, config, seed
        self.version = 0

    def load(self, version: int, weights: Weights) -> None:
        self.policy.load_tuned(weights)
        self.engine.refresh()
        self.version = version

    @torch.no_grad()
    def roll_out(self, chunk: Chunk) -> tuple[list[Group], list[View]]:
        """A group and a view for each sample. Every draw is a function of the seed, the step and the slot."""
        vlim, samples = self.policy.vlim, chunk.samples
        rngs = [stream("rollout", self.seed, chunk.step, chunk.first_slot + index) for index in range(len(samples))]
        with self.policy.autocast():
            views = vlim.look([sample.photo for sample in samples])
            queries = [Query(view, sample.expression) for view, sample in zip(views, samples, strict=True)]
            drawn = self.engine.sample(queries, [int(rng.integers(2**62)) for rng in rngs])
            kept = [
                group if sample.targets else _with_refusal(group)
                for group, sample in zip(drawn.groups, samples, strict=True)
            ]
            answers = [[REFUSAL if one is None else one.answer for one in group] for group in kept]
            queries = [replace(query, answers=own) for query, own in zip(queries, answers, strict=True)]
            reading = drawn.read(queries)
            lap("sampling")
            contours = [own for wanted in turns(reading) for own in self._evolve(reading, wanted, rngs)]
        lengths = [len(decisions(answer)) for own in answers for answer in own]
        log_probs = iter(np.split(reading.log_probs.cpu().numpy(), np.cumsum(lengths)))
        groups = [
            Group(sample, self.version, [_rollout(one, next(log_probs)) for one in group], own)
            for sample, group, own in zip(samples, kept, contours, strict=True)
        ]
        # A copy, since a slice of the tower's output would travel with the whole batch behind it.
        distinct = {view.photo_id: view for view in views}
        shipped = {key: replace(view, features=view.features.clone()).to("cpu") for key, view in distinct.items()}
        lap("contours")
        return groups, [shipped[view.photo_id] for view in views]

    def _evolve(self, reading: Reading, wanted: np.ndarray, rngs: Sequence[np.random.Generator]) -> list[Contours]:
        head, sizes = self.policy.contour, self.policy.config.contour
        counts, rngs = box_counts(reading)[wanted], list(compress(rngs, wanted))
        shape = (sizes.cycles, sizes.max_vertices, sizes.chunk, 2)
        if not any(counts):
            return [Contours.empty(sizes.cycles, sizes.max_vertices, sizes.chunk, sizes.layers)] * len(counts)
        draws = [rng.standard_normal((count, *shape), np.float32) for rng, count in zip(rngs, counts, strict=True)]
        noise = self.config.action_noise * torch.from_numpy(np.concatenate(draws)).to(self.policy.device)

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
        by_group = (np.split(field.cpu().numpy(), np.cumsum(counts)[:-1]) for field in fields)
        return [Contours(*own) for own in zip(*by_group, strict=True)]


def _with_refusal(group: Sequence[Decoded]) -> Sequence[Decoded | None]:
    """If nothing refused, the last answer makes way for a refusal, marked None. Otherwise there would be no signal."""
    return group if any(one.answer == REFUSAL for one in group) else [*group[:-1], None]


def _rollout(decoded: Decoded | None, log_probs: np.ndarray) -> Rollout:
    if decoded is None:
        return Rollout(REFUSAL, log_probs, log_probs, injected=True)
    return Rollout(decoded.answer, log_probs, decoded.log_probs)
