"""What the contour head reads from the language model. All of it is detached."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from contour_rl.data.answers import BOX_LENGTH, box_count, to_boxes
from contour_rl.policy.seating import ALIGNMENT, padded_rows
from contour_rl.policy.transfer import upload
from contour_rl.policy.views import View
from contour_rl.policy.vlim import Reading, Vlim

RINGS_AT_ONCE = 384
"""A query is never split, so there may be that many more."""
CPU_STATES_AT_ONCE = 800_000
"""Numbers in the action decoder's states. Past this, a CPU gains nothing from a larger batch and loses its cache."""


@dataclass(frozen=True)
class Readout:
    """An instance is one box of one answer. Instances are in the order of the queries, and so of the photos."""

    views: list[View]
    """Of each photo that has an instance."""
    grids: list[Tensor]
    """Those photos' visual grids, [rows, columns, width]."""
    instances_per_photo: list[int]
    expression_states: Tensor
    """[queries, routed blocks, tokens, width]"""
    expression_mask: Tensor
    """[queries, tokens]"""
    features: Tensor
    """[instances, width]"""
    boxes: Tensor
    """[instances, 4], as fractions of the photo. It is on the host, as are the sizes."""
    photo_sizes: Tensor
    """[instances, 2]: width and height."""
    query_of: Tensor
    siblings: Tensor
    """[instances, most boxes]: the instances of the same answer, the instance itself among them, then -1."""


def turns(vlim: Vlim, reading: Reading, wanted: Sequence[bool] | None = None) -> list[np.ndarray]:
    """Masks that cut the `wanted` queries, or all, into runs with a bounded number of instances, for memory."""
    sizes, at_once = vlim.config.contour, RINGS_AT_ONCE
    if vlim.device.type == "cpu":
        at_once = min(at_once, max(1, CPU_STATES_AT_ONCE // (sizes.max_vertices * sizes.width)))
    chosen = np.ones(len(reading.packed.queries), bool) if wanted is None else np.array(wanted)
    counts = box_counts(reading) * chosen
    turn = (counts.cumsum() - counts) // at_once
    return [chosen & (turn == number) for number in np.unique(turn[chosen])]


def box_counts(reading: Reading) -> np.ndarray:
    return np.array([sum(map(box_count, query.answers)) for query in reading.packed.queries])


@torch.no_grad()
def read_out(vlim: Vlim, reading: Reading, wanted: Sequence[bool] | np.ndarray | None = None) -> Readout:
    """The instances of the `wanted` queries, or of all. There must be at least one."""
    packed, device = reading.packed, vlim.device
    places: list[int] = []
    query_of: list[int] = []
    boxes, siblings = [], []
    for index, (query, by_answer) in enumerate(zip(packed.queries, packed.answer_places, strict=True)):
        if wanted is not None and not wanted[index]:
            continue
        for answer, own in zip(query.answers, by_answer, strict=True):
            count = box_count(answer)
            siblings += [np.arange(len(query_of), len(query_of) + count)] * count
            places += own[: count * BOX_LENGTH]
            query_of += [index] * count
            boxes.append(to_boxes(answer))
    rows, counts = np.unique(np.take(packed.rows, query_of), return_counts=True)
    views = [packed.views[row] for row in rows]
    word_rows, sibling_rows = padded_rows(packed.expression_places), padded_rows(siblings)
    if device.type == "cuda":
        word_rows, sibling_rows = _aligned(word_rows), _aligned(sibling_rows, vlim.config.contour.roi_side**2)
    words, box_places, query_index, sibling_index = upload(
        device, word_rows, np.array(places), np.array(query_of), sibling_rows
    )
    return Readout(
        views=views,
        grids=[
            reading.image_states(vlim.grid_block, row).unflatten(0, packed.views[row].grid).detach().float()
            for row in rows
        ],
        instances_per_photo=counts.tolist(),
        expression_states=torch.stack([reading.blocks[block][words] for block in vlim.routed_blocks], dim=1).float(),
        expression_mask=words >= 0,
        features=reading.final[box_places].float().unflatten(0, (-1, BOX_LENGTH)).mean(dim=1),
        boxes=torch.tensor(np.concatenate(boxes), dtype=torch.float32),
        photo_sizes=torch.tensor(np.repeat([view.size for view in views], counts, axis=0), dtype=torch.float32),
        query_of=query_index,
        siblings=sibling_index,
    )


def _aligned(rows: np.ndarray, other_keys: int = 0) -> np.ndarray:
    """Pad rows that attention reads, after `other_keys`. On a GPU, unaligned lengths are compiled for separately."""
    return np.pad(rows, [(0, 0), (0, -(other_keys + rows.shape[1]) % ALIGNMENT)], constant_values=-1)
