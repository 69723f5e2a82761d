"""The part of an instance's credit that the noise earned: as a whole, or vertex by vertex."""

import numpy as np

from contour_rl.data import masks
from contour_rl.data.records import Group
from contour_rl.reward.verdicts import Verdict

STOPS = (np.arange(4) + 0.5) / 4
"""Where along an edge the targets' masks are read."""


def instance_gains(calm: Verdict, sampled: Verdict, plan: np.ndarray) -> np.ndarray:
    """[instances]: what a term's verdict on one rollout gained from the noise. The `plan` is the calm one.

    Credits that did not move say nothing, so each instance gets the change of the score. That is a mean over the
    instances, and so is multiplied by their number to be in the units of a credit.
    """
    if calm.qualities is not None and sampled.qualities is not None:
        return (plan * (sampled.qualities - calm.qualities)).sum(axis=1)
    if calm.credits is not None and sampled.credits is not None and (sampled.credits != calm.credits).any():
        return sampled.credits - calm.credits
    return np.full(len(plan), len(plan) * (sampled.score - calm.score))


def vertex_gains(group: Group, plan: np.ndarray, quality: np.ndarray, areas: np.ndarray) -> np.ndarray:
    """[instances, vertices]: the area that a vertex's shift swept with its two edges, times what that is worth.

    `plan` and `quality`, [instances, targets], and `areas` are those of the calm contours. To first order, a pixel
    gained on a target adds 1 / union to the IoU, one gained off it takes IoU / union away, and one off the photo
    does nothing. The pixels are those midway between the calm and the sampled contour.
    """
    photo, counts = group.sample.photo, group.contours.vertex_counts[:, None]
    size = (photo.width, photo.height)
    calm, sampled = group.contours.calm * size, group.contours.sampled * size
    index = np.arange(calm.shape[1])
    real = index < counts

    def neighbours(values: np.ndarray, step: int) -> np.ndarray:
        return np.take_along_axis(values, ((index + step) % counts)[..., None], axis=1)

    midway = (sampled + calm) / 2
    points = midway[:, :, None] + STOPS[:, None] * (neighbours(midway, 1) - midway)[:, :, None]
    worth = np.zeros(points.shape[:-1])
    for target, share, iou in zip(group.sample.masks, plan.T, quality.T, strict=True):
        union = (areas + masks.area(target)) / (1 + iou)
        on_target = masks.covers(masks.decode(target), points)
        worth += (share / union)[:, None, None] * np.where(on_target, 1, -iou[:, None, None])
    worth *= ((points >= 0) & (points < size)).all(axis=-1)

    # An edge follows the vertex that starts it less and less, and the one that ends it more and more.
    normals = outward_normals(calm, neighbours(calm, 1), real)
    as_start, as_end = (normals * (worth * follows).mean(axis=-1, keepdims=True) for follows in (1 - STOPS, STOPS))
    return ((sampled - calm) * (as_start + neighbours(as_end, -1))).sum(axis=-1) * real


def outward_normals(rings: np.ndarray, ends: np.ndarray, real: np.ndarray) -> np.ndarray:
    """The normal of the edge from each vertex to its end, as long as the edge, [rings, vertices, 2].

    Around holes and gaps a ring crosses itself, and masks are filled by the even-odd rule. So the ring's winding
    can't say which side of an edge is outside. It is the side on which a ray crosses an even number of edges.
    """
    index = np.arange(rings.shape[1])
    edges, middles = ends - rings, (ends + rings) / 2
    normals = edges[..., ::-1] * (1, -1)

    # [ring, edge, other edge]: on which side of the edge's ray the other one starts and ends.
    start_side, end_side = (edges @ p.mT - (edges * middles).sum(axis=-1, keepdims=True) for p in (rings, ends))
    ring, edge, other = np.nonzero(((start_side > 0) != (end_side > 0)) & real[:, None] & (index != index[:, None]))
    start, end = start_side[ring, edge, other], end_side[ring, edge, other]
    meeting = rings[ring, other] + (start / (start - end))[:, None] * edges[ring, other]
    ahead = ((meeting - middles[ring, edge]) * normals[ring, edge]).sum(axis=-1) > 0
    crossings = np.bincount((ring * len(index) + edge)[ahead], minlength=real.size).reshape(real.shape)
    return normals * np.where(crossings % 2, -1, 1)[..., None]
