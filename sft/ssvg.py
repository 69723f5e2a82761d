"""SSVG's objective: L1 and GIoU on the box, focal and dice on the mask, and the verifier's contrastive loss."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image, ImageDraw
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from contour_rl.data import masks
from contour_rl.data.answers import REFUSAL, Answer
from contour_rl.data.records import Chunk
from contour_rl.data.sample import Sample, parses_of
from contour_rl.data.stopwatch import lap
from contour_rl.data.syntax import Parse
from contour_rl.data.tally import Tally
from contour_rl.policy import direct
from contour_rl.policy.device import gather_from_ranks
from contour_rl.policy.layers import dropout
from contour_rl.policy.packing import Query
from contour_rl.policy.phrases import Phrases, tokens_of
from contour_rl.policy.ssvg import UPSAMPLING
from contour_rl.sft.objective import Tuning, weighted

MASK_WEIGHTS = {"focal": 1.0, "dice": 1.0}
BOX_WEIGHTS = {"box_l1": 1.0, "box_giou": 1.0, "verification": 0.1}
FOCAL_ALPHA, FOCAL_GAMMA = 0.25, 2
TEMPERATURE = 0.07


@dataclass(frozen=True)
class Lesson:
    sample: Sample
    parse: Parse
    dropout_seed: int
    answers: Sequence[Answer] = (REFUSAL,)
    """The prompt alone."""


class Ssvg(Tuning):
    """Mask terms are means over the step's expressions, and the others over those that have a target.

    Several targets count as their union and its box. Stage I needs no masks, and fills the boxes instead.
    """

    def prepare(self, step: int, batch: Sequence[Chunk], tally: Tally) -> list[Lesson]:
        """The negatives are the whole step's, so they don't depend on how it is split."""
        drawn, vlim = self.begin(step, batch), self.policy.vlim
        parses = parses_of([sample for sample, _ in drawn])
        lessons = [
            Lesson(sample, parse, int(rng.integers(2**63))) for (sample, rng), parse in zip(drawn, parses, strict=True)
        ]
        own = [(one.parse.lemma, self._subject_ids(one), bool(one.sample.targets)) for one in lessons]
        self._lemmas, ids, targeted = zip(*gather_from_ranks(own), strict=True)
        self._targeted = sum(targeted)
        with torch.no_grad():
            flat = vlim.words(torch.tensor(np.concatenate(ids), device=vlim.device)).float()
        self._subjects = F.normalize(torch.stack([part.mean(0) for part in flat.split(list(map(len, ids)))]), dim=-1)
        return lessons

    def losses(self, lessons: Sequence[Lesson], tally: Tally) -> Iterator[Tensor]:
        policy, head, samples = self.policy, self.policy.ssvg, [lesson.sample for lesson in lessons]
        with policy.autocast(), torch.set_grad_enabled(self._trains_vlim):
            views = policy.vlim.look([sample.photo for sample in samples])
            reading = policy.vlim([Query(view, sample.expression) for view, sample in zip(views, samples, strict=True)])
        torch.manual_seed(lessons[0].dropout_seed)
        with policy.autocast(), dropout(head, self.config.dropout):
            refined, phrases = direct.refine(policy, reading, [lesson.parse for lesson in lessons])
            boxes, logits = head(refined, phrases)
            rebuilt = head.verifier(refined.plain, boxes, phrases) if head.verifier else None

        cells = [head.to_cells(self._coverage(sample, view.grid)) for sample, view in zip(samples, views, strict=True)]
        truth = pad_sequence(cells, batch_first=True).to(logits.device)
        loss = weighted(mask_terms(logits, truth, refined.grids.real), MASK_WEIGHTS, tally) / len(self._lemmas)
        if targeted := [index for index, sample in enumerate(samples) if sample.targets]:
            corners = (samples[index].boxes for index in targeted)
            wanted = boxes.new_tensor([[*own[:, :2].min(axis=0), *own[:, 2:].max(axis=0)] for own in corners])
            terms = box_terms(boxes[targeted], wanted)
            if rebuilt is not None:
                differs = np.not_equal.outer([lesson.parse.lemma for lesson in lessons], self._lemmas)
                terms["verification"] = verification(rebuilt, phrases, self._subjects, differs)[targeted]
            loss = loss + weighted(terms, BOX_WEIGHTS, tally) / self._targeted
        yield loss
        lap("ssvg")

    def _subject_ids(self, lesson: Lesson) -> list[int]:
        branch = self.policy.vlim.prompter.branch(lesson.sample.expression)
        return [branch.ids[branch.expression[index]] for index in tokens_of(branch, lesson.parse.subject)]

    def _coverage(self, sample: Sample, grid: tuple[int, int]) -> Tensor:
        """The share of each of the head's cells that the targets cover."""
        drawn = masks.union(sample.masks if self.stage == 2 else [], sample.photo.height, sample.photo.width)
        picture = Image.fromarray(masks.decode(drawn) * np.uint8(255))
        for target in sample.targets if self.stage == 1 else ():
            ImageDraw.Draw(picture).rectangle(target.box, fill=255)
        cells = picture.resize((grid[1] * UPSAMPLING, grid[0] * UPSAMPLING), Image.Resampling.BOX)
        return torch.from_numpy(np.array(cells)) / 255


def mask_terms(logits: Tensor, truth: Tensor, real: Tensor) -> dict[str, Tensor]:
    counted = real[..., None].expand_as(logits)
    found = logits.sigmoid() * counted
    entropy = F.binary_cross_entropy_with_logits(logits, truth, reduction="none")
    focal = (FOCAL_ALPHA * truth + (1 - FOCAL_ALPHA) * (1 - truth)) * (found - truth).abs() ** FOCAL_GAMMA * entropy
    return {
        "focal": focal.sum(dim=(1, 2)) / counted.sum(dim=(1, 2)),
        "dice": 1 - (2 * (found * truth).sum(dim=(1, 2)) + 1) / ((found + truth).sum(dim=(1, 2)) + 1),
    }


def box_terms(boxes: Tensor, wanted: Tensor) -> dict[str, Tensor]:
    def area(low: Tensor, high: Tensor) -> Tensor:
        return (high - low).clamp(min=0).prod(dim=-1)

    (low, high), (true_low, true_high) = boxes.chunk(2, dim=-1), wanted.chunk(2, dim=-1)
    both = area(low.maximum(true_low), high.minimum(true_high))
    either = area(low, high) + area(true_low, true_high) - both
    hull = area(low.minimum(true_low), high.maximum(true_high))
    giou = both / either - (hull - either) / hull
    return {"box_l1": (boxes - wanted).abs().sum(dim=-1), "box_giou": 1 - giou}


def verification(rebuilt: Tensor, phrases: Phrases, subjects: Tensor, differs: np.ndarray) -> Tensor:
    """A rebuilt subject against its own, its object, and those of the step's `subjects` that are another word."""
    own = torch.stack([(rebuilt * phrases.target(mask)).sum(dim=-1) for mask in (phrases.subject, phrases.object)], 1)
    counted = torch.cat([phrases.object.any(dim=1, keepdim=True), torch.from_numpy(differs).to(rebuilt.device)], dim=1)
    logits = torch.cat([own, rebuilt @ subjects.T], dim=1) / TEMPERATURE
    return -logits.masked_fill(~F.pad(counted, (1, 0), value=True), -torch.inf).log_softmax(dim=1)[:, 0]
