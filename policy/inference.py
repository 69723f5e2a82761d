"""Prediction: greedy answers and noise-free contours."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch

from contour_rl.data import answers, masks
from contour_rl.data.answers import Answer
from contour_rl.data.records import Prediction
from contour_rl.data.sample import Sample
from contour_rl.policy import decoder
from contour_rl.policy.model import Policy
from contour_rl.policy.packing import Query
from contour_rl.policy.readout import read_out


def true_answer(sample: Sample) -> Answer:
    """The boxes of `answer_order(sample)`."""
    return answers.from_boxes(sample.boxes[answer_order(sample)])


def answer_order(sample: Sample) -> np.ndarray:
    """An answer gives its targets from left to right."""
    return np.lexsort(sample.boxes.T[::-1])


@torch.no_grad()
def predict(policy: Policy, samples: Sequence[Sample], *, true_boxes: bool = False) -> list[Prediction]:
    """Neighbouring samples of one photo share its pass. With `true_boxes`, only the contours are predicted."""
    with policy.autocast():
        views = policy.vlim.look([sample.photo for sample in samples])
        queries = [Query(view, sample.expression) for view, sample in zip(views, samples, strict=True)]
        given = [true_answer(sample) for sample in samples] if true_boxes else decoder.greedy(policy.vlim, queries)
        paths = iter(_paths(policy, [replace(q, answers=[a]) for q, a in zip(queries, given, strict=True)]))
    predictions = []
    for sample, answer in zip(samples, given, strict=True):
        own = [next(paths) for _ in range(answers.box_count(answer))]
        drawn = [masks.from_ring(path[-1], sample.photo.height, sample.photo.width) for path in own]
        predictions.append(Prediction(answers.to_boxes(answer), drawn, own))
    return predictions


def _paths(policy: Policy, queries: Sequence[Query]) -> list[np.ndarray]:
    queries = [query for query in queries if answers.box_count(query.answers[0])]
    if not queries:
        return []
    scene = policy.contour.observe(read_out(policy.vlim, policy.vlim(queries)))
    paths = scene.rings.to_photo(policy.contour.evolve(scene).path).cpu().numpy()
    return [path[:, :count] for path, count in zip(paths, scene.rings.counts.tolist(), strict=True)]
