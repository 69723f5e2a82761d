"""The part of an instance's credit that each vertex's own noise earned."""

import numpy as np

from contour_rl.data import masks
from contour_rl.data.records import Group


def vertex_gains(group: Group, plan: np.ndarray, quality: np.ndarray, areas: np.ndarray) -> np.ndarray:
    """[instances, vertices]: the area that a vertex's shift swept, times what a pixel there is worth.

    `plan` and `quality`, [instances, targets], and `areas` are those of the calm contours. To first order, a pixel
    gained on a target adds 1 / union to the IoU, one gained off it takes IoU / union away, and one off the photo
    does nothing.
    """
    photo, counts = group.sample.photo, group.contours.vertex_counts[:, None]
    size = (photo.width, photo.height)
    calm, sampled = group.contours.calm * size, group.contours.sampled * size
    index = np.arange(calm.shape[1])
    real = index < counts
    after, before = (np.take_along_axis(calm, ((index + step) % counts)[..., None], axis=1) for step in (1, -1))
    # The unit normal times the vertex's arc length is half the chord between its neighbours, turned a quarter.
    normals = (after - before)[..., ::-1] * (0.5, -0.5) * real[..., None]
    outward = np.where((calm * normals).sum(axis=(1, 2)) < 0, -1, 1)[:, None]
    swept = outward * ((sampled - calm) * normals).sum(axis=-1)

    midway = (sampled + calm) / 2
    worth = np.zeros(swept.shape)
    for target, share, iou in zip(group.sample.masks, plan.T, quality.T, strict=True):
        union = (areas + masks.area(target)) / (1 + iou)
        worth += (share / union)[:, None] * np.where(masks.covers(masks.decode(target), midway), 1, -iou[:, None])
    return swept * worth * ((midway >= 0) & (midway < size)).all(axis=-1)
