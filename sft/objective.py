"""Stage I is cross-entropy on the answer. Stage II adds the contour, distance and router losses."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor, nn

from contour_rl.data import answers
from contour_rl.data.answers import Answer
from contour_rl.data.records import Chunk
from contour_rl.data.sample import Sample
from contour_rl.data.seeds import stream
from contour_rl.data.stopwatch import lap
from contour_rl.data.tally import Tally
from contour_rl.policy.device import sum_over_ranks
from contour_rl.policy.inference import answer_order, true_answers
from contour_rl.policy.layers import dropout
from contour_rl.policy.model import Policy
from contour_rl.policy.packing import Query
from contour_rl.policy.readout import Readout, read_out
from contour_rl.policy.rings import Rings, grid_points, vertex_counts
from contour_rl.sft import losses
from contour_rl.sft.config import SftConfig
from contour_rl.sft.targets import DISTANCE_GRID, REGION_EXTENT, jitter, make_targets

WEIGHTS = {
    "trajectory": 2.0,
    "region": 2 * 0.35,
    "smoothness": 2 * 0.02,
    "spacing": 2 * 0.05,
    "distance": 0.178,
    "router": 1.0,
}


@dataclass(frozen=True)
class Lesson:
    sample: Sample
    answers: Sequence[Answer]
    """The true answer alone."""
    start_boxes: np.ndarray
    dropout_seed: int


def weighted(terms: Mapping[str, Tensor], weights: Mapping[str, float], tally: Tally) -> Tensor:
    """The weighted sum of all values of all terms. Each term's mean is logged."""
    sums = {name: values.sum() for name, values in terms.items()}
    for name, total in sums.items():
        tally.add_tensor(f"loss/{name}", total, len(terms[name]))
    return torch.stack([weights[name] * total for name, total in sums.items()]).sum()


class Tuning:
    """What trains in a supervised stage, and when."""

    def __init__(self, policy: Policy, config: SftConfig, stage: int, seed: int) -> None:
        self.policy, self.config, self.stage, self.seed = policy, config, stage, seed
        self._earlier_steps = policy.head.supervised_steps
        self._trains_head = stage == 2 or policy.config.head == "ssvg"
        if config.tune == "adapter":
            policy.add_adapter(seed)
            if policy.config.new_tokens and policy.config.head == "contour":
                policy.vlim.free_last_rows(policy.config.new_tokens)

    def branches(self) -> dict[str, list[nn.Parameter]]:
        branches = self.policy.branches(whole=self.config.tune == "all")
        if not self._trains_head:
            return {"vlim": branches["vlim"]}
        return branches if self.config.vlim_steps else {"head": branches["head"]}

    def frozen(self, step: int) -> set[str]:
        return {"vlim"} if self._trains_head and step > self.config.vlim_steps else set()

    def begin(self, step: int, batch: Sequence[Chunk]) -> list[tuple[Sample, np.random.Generator]]:
        """This rank's samples, each with the random stream of its slot."""
        self._trains_vlim = not self.frozen(step)
        slots = (pair for chunk in batch for pair in enumerate(chunk.samples, chunk.first_slot))
        return [(sample, stream("lesson", self.seed, step, slot)) for slot, sample in slots]

    def reach(self, step: int) -> None:
        if self._trains_head:
            self.policy.head.supervised_steps = self._earlier_steps + step


class Supervised(Tuning):
    """Cross-entropy is a mean over the step's decisions, and the other terms over its instances."""

    def prepare(self, step: int, batch: Sequence[Chunk], tally: Tally) -> list[Lesson]:
        lessons = []
        for sample, rng in self.begin(step, batch):
            (answer,) = true_answers(sample)
            boxes = jitter(answers.to_boxes(answer), (step - 1) / self.config.jitter_steps, rng)
            lessons.append(Lesson(sample, [answer], boxes, int(rng.integers(2**63))))
        device = self.policy.device
        self._decisions = sum_over_ranks(sum(len(answers.decisions(lesson.answers[0])) for lesson in lessons), device)
        self._instances = sum_over_ranks(sum(len(lesson.sample.targets) for lesson in lessons), device)
        return lessons

    def losses(self, lessons: Sequence[Lesson], tally: Tally) -> Iterator[Tensor]:
        vlim = self.policy.vlim
        with self.policy.autocast(), torch.set_grad_enabled(self._trains_vlim):
            views = vlim.look([lesson.sample.photo for lesson in lessons])
            reading = vlim(
                [Query(v, one.sample.expression, one.answers) for v, one in zip(views, lessons, strict=True)]
            )
        entropy = -reading.log_probs.sum()
        tally.add_tensor("loss/cross_entropy", entropy, len(reading.log_probs))
        yield entropy / self._decisions
        lap("tokens")
        if self.stage == 2 and any(lesson.sample.targets for lesson in lessons):
            yield weighted(self._contour_terms(lessons, read_out(vlim, reading)), WEIGHTS, tally) / self._instances
            lap("contours")

    def _contour_terms(self, lessons: Sequence[Lesson], readout: Readout) -> dict[str, Tensor]:
        head = self.policy.contour
        boxes = torch.from_numpy(np.concatenate([lesson.start_boxes for lesson in lessons])).to(readout.boxes)
        # The targets are drawn on the host. It does so first, while the GPU is still busy with the tokens.
        counts = vertex_counts(boxes, readout.photo_sizes, head.config)
        truths = [lesson.sample.masks[index] for lesson in lessons for index in answer_order(lesson.sample)]
        targets = make_targets(truths, Rings(boxes, counts), self.config.region_grid, self.config.rings)
        targets = targets.to(self.policy.device)
        torch.manual_seed(lessons[0].dropout_seed)
        with self.policy.autocast(), dropout(head, self.config.dropout):
            scene = head.observe(replace(readout, boxes=boxes), counts)
            evolution = head.evolve(scene)
            cells = scene.rings.to_photo(grid_points(DISTANCE_GRID, REGION_EXTENT, self.policy.device)[None])
            distance = head.distance(scene.pixels.sample(cells))[..., 0].float()
        rings, path, chunk = scene.rings, evolution.path, head.config.chunk
        routing = torch.cat([routing.probabilities for routing in evolution.routings], dim=1)
        return {
            "trajectory": losses.trajectory(rings, path, targets.ring, chunk),
            "region": losses.region(rings, path, targets.region, chunk, self.config.region_grid),
            "smoothness": losses.smoothness(rings, path[:, -1]),
            "spacing": losses.spacing(rings, path[:, -1]),
            "distance": (distance - targets.distance).abs().mean(dim=1),
            "router": losses.router(routing).expand(len(boxes)),
        }
