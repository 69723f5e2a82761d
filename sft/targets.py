"""What stage II asks of each instance, in the units of its jittered box."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import torch
from scipy.spatial.distance import cdist
from torch import Tensor

from contour_rl.data import masks, outlines
from contour_rl.data.masks import Rle
from contour_rl.policy.rings import Rings, grid_points

REGION_EXTENT = 1.6
DISTANCE_GRID = 16
DISTANCE_LIMIT = 0.25
JITTER_START, JITTER_END = 0.05, 0.1


@dataclass(frozen=True)
class Targets:
    ring: Tensor
    """[instances, vertices, 2]"""
    region: Tensor
    """The true mask on the region grid, [instances, cells]."""
    distance: Tensor
    """Signed distance to the outline on the distance grid, positive inside, [instances, cells]."""

    def to(self, device: torch.device) -> "Targets":
        return Targets(*(part.to(device, non_blocking=True) for part in (self.ring, self.region, self.distance)))


def jitter(boxes: np.ndarray, progress: float, rng: np.random.Generator) -> np.ndarray:
    """Move each edge, so that the head learns to start from a box that is not quite right."""
    reach = JITTER_START + (JITTER_END - JITTER_START) * min(1, progress)
    sizes = np.tile(boxes[:, 2:] - boxes[:, :2], 2)
    return (boxes + rng.uniform(-reach, reach, boxes.shape) * sizes).clip(0, 1)


def make_targets(truths: Sequence[Rle], rings: Rings, region_grid: int, parts: str = "bridged") -> Targets:
    """For rings on the host."""
    region_cells, distance_cells = (grid_points(side, REGION_EXTENT).numpy() for side in (region_grid, DISTANCE_GRID))
    centres, sizes, goals = (tensor.numpy() for tensor in (rings.centre, rings.size, rings.ellipse()))
    regions, distances = [], []
    for truth, centre, size, goal, count in zip(truths, centres, sizes, goals, rings.host_counts, strict=True):
        taught, edge, ring = _outline(truth["counts"], *truth["size"], parts)
        dense = masks.decode(taught)
        centre, size = centre * dense.shape[::-1], size * dense.shape[::-1]
        goal[:count] = (outlines.align(ring, centre + size * goal[:count]) - centre) / size
        regions.append(masks.covers(dense, centre + size * region_cells))
        gaps = cdist(distance_cells, (edge - centre) / size, "sqeuclidean").min(axis=1) ** 0.5
        gaps = gaps.clip(max=DISTANCE_LIMIT)
        distances.append(np.where(masks.covers(dense, centre + size * distance_cells), gaps, -gaps))
    return Targets(*(torch.from_numpy(np.array(part, np.float32)) for part in (goals, regions, distances)))


@lru_cache(maxsize=64)
def _outline(counts: bytes, height: int, width: int, parts: str) -> tuple[Rle, np.ndarray, np.ndarray]:
    """The mask to teach, all points of its edge, and the ring to follow. Expressions often refer to one object."""
    loops = outlines.trace(masks.decode(whole := Rle(size=[height, width], counts=counts)))
    if parts == "bridged":
        return whole, np.concatenate(loops), outlines.bridge(loops)
    largest = max(loops, key=lambda loop: abs(outlines.signed_area(loop)))
    return masks.from_polygons([largest], height, width), largest, largest
