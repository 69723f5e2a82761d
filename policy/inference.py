"""Prediction: greedy answers and noise-free contours."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch

from contour_rl.data import answers, masks
from contour_rl.data.answers import MAX_BOXES, Answer
from contour_rl.data.records import Prediction
from contour_rl.data.sample import Sample
from contour_rl.policy import decoder
from contour_rl.policy.model import Policy
from contour_rl.policy.packing import Query
from contour_rl.policy.readout import read_out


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
        return outline(policy, [replace(q, answers=true_answers(s)) for q, s in zip(queries, samples, strict=True)])
    return outline(policy, ground(policy, queries))


def ground(policy: Policy, queries: Sequence[Query]) -> list[Query]:
    """The queries with their answers."""
    with policy.autocast():
        found = decoder.greedy(policy.vlim, queries)
    return [replace(query, answers=[answer]) for query, answer in zip(queries, found, strict=True)]


@torch.no_grad()
def outline(policy: Policy, queries: Sequence[Query]) -> list[Prediction]:
    """A contour in every box of each query's answers."""
    paths, predictions = iter(_paths(policy, queries)), []
    for query in queries:
        boxes = np.concatenate([answers.to_boxes(answer) for answer in query.answers])
        own = [next(paths) for _ in boxes]
        predictions.append(Prediction(boxes, [masks.from_ring(path[-1], *query.view.size[::-1]) for path in own], own))
    return predictions


def _paths(policy: Policy, queries: Sequence[Query]) -> list[np.ndarray]:
    queries = [query for query in queries if answers.box_count(query.answers[0])]
    if not queries:
        return []
    with policy.autocast():
        scene = policy.contour.observe(read_out(policy.vlim, policy.vlim(queries)))
        paths = scene.rings.to_photo(policy.contour.evolve(scene).path).cpu().numpy()
    return [path[:, :count] for path, count in zip(paths, scene.rings.counts.tolist(), strict=True)]
