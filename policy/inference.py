"""Prediction, with either head. The contour head's is a greedy answer and noise-free contours."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch

from contour_rl.data import answers, masks, syntax
from contour_rl.data.answers import MAX_BOXES, Answer
from contour_rl.data.records import Prediction
from contour_rl.data.sample import Sample, parses_of
from contour_rl.data.stopwatch import lap
from contour_rl.policy import decoder, direct
from contour_rl.policy.model import Policy
from contour_rl.policy.packing import Query
from contour_rl.policy.readout import box_counts, read_out, turns
from contour_rl.policy.vlim import Reading


def true_answers(sample: Sample) -> list[Answer]:
    """The boxes of `answer_order(sample)`, in as many answers as they need."""
    boxes = sample.boxes[answer_order(sample)]
    return [answers.from_boxes(boxes[start : start + MAX_BOXES]) for start in range(0, len(boxes) or 1, MAX_BOXES)]


def answer_order(sample: Sample) -> np.ndarray:
    """An answer gives its targets from left to right."""
    return np.lexsort(sample.boxes.T[::-1])


@torch.no_grad()
def predict(policy: Policy, samples: Sequence[Sample], *, true_boxes: bool = False) -> list[Prediction]:
    """Neighbouring samples of one photo share its pass. With `true_boxes`, only the contours are predicted."""
    with policy.autocast():
        views = policy.vlim.look([sample.photo for sample in samples])
        queries = [Query(view, sample.expression) for view, sample in zip(views, samples, strict=True)]
        if true_boxes:
            queries = [replace(query, answers=true_answers(s)) for query, s in zip(queries, samples, strict=True)]
            return _outline(policy, policy.vlim(queries))
    return answer(policy, queries, parses_of(samples) if policy.config.head == "ssvg" else ())


@torch.inference_mode(False)  # A caller's would make the graphs' buffers read-only for every later call outside it.
@torch.no_grad()
def answer(policy: Policy, queries: Sequence[Query], parses: Sequence[syntax.Parse] = ()) -> list[Prediction]:
    """The SSVG head parses the expressions itself, unless it is given their `parses`."""
    if policy.config.head == "ssvg":
        return direct.segment(policy, queries, parses or syntax.parse([query.expression for query in queries]))
    with policy.autocast():
        return _outline(policy, decoder.greedy(policy.vlim, queries))


def _outline(policy: Policy, reading: Reading) -> list[Prediction]:
    """A contour in every box of each query's answers."""
    lap("grounding")
    paths, predictions = (
        (path for wanted in turns(policy.vlim, reading) for path in _paths(policy, reading, wanted)),
        [],
    )
    for query in reading.packed.queries:
        boxes = np.concatenate([answers.to_boxes(answer) for answer in query.answers])
        own = [next(paths) for _ in boxes]
        predictions.append(Prediction(boxes, [masks.from_ring(path[-1], *query.view.size[::-1]) for path in own], own))
    lap("contours")
    return predictions


def _paths(policy: Policy, reading: Reading, wanted: np.ndarray) -> list[np.ndarray]:
    if not box_counts(reading)[wanted].any():
        return []
    scene = policy.contour.observe(read_out(policy.vlim, reading, wanted))
    paths = scene.rings.to_photo(policy.contour.evolve(scene).path).cpu().numpy()
    return [path[:, :count] for path, count in zip(paths, scene.rings.host_counts, strict=True)]
