"""The geometry of a batch of closed rings. Points are [instances, vertices, 2], padded to the longest ring.

The policy works in box units: the box's centre is the origin, and its sides have length 1.
"""

import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from contour_rl.policy.config import ContourConfig
from contour_rl.policy.transfer import upload

REFERENCE_SIDE = 640
VERTEX_MULTIPLE = 8


def vertex_counts(boxes: Tensor, photo_sizes: Tensor, config: ContourConfig) -> Tensor:
    """From the perimeter of the inscribed ellipse, by Ramanujan's formula."""
    scaled = photo_sizes * REFERENCE_SIDE / photo_sizes.amax(dim=-1, keepdim=True)
    a, b = ((boxes[:, 2:] - boxes[:, :2]) * scaled / 2).unbind(dim=-1)
    perimeter = math.pi * (3 * (a + b) - ((3 * a + b) * (a + 3 * b)).sqrt())
    counts = (perimeter / config.vertex_spacing / VERTEX_MULTIPLE).round().long() * VERTEX_MULTIPLE
    return counts.clamp(config.min_vertices, config.max_vertices)


def grid_points(side: int, extent: float, device: torch.device | None = None) -> Tensor:
    """The cell centres of a square grid over the box grown `extent` times, row by row, [side * side, 2]."""
    axis = ((torch.arange(side, device=device) + 0.5) / side - 0.5) * extent
    return torch.cartesian_prod(axis, axis).flip(-1)


class Rings:
    """The boxes and the numbers of vertices, which stay fixed while the points move."""

    def __init__(self, boxes: Tensor, counts: Tensor) -> None:
        """`counts` is on the host, since shapes follow from it."""
        self.centre = (boxes[:, :2] + boxes[:, 2:]) / 2
        self.size = boxes[:, 2:] - boxes[:, :2]
        self.host_counts = counts.numpy()
        lengths, length_of = np.unique(self.host_counts, return_inverse=True)
        # Rings come in a few `lengths`, and `length_of` numbers each ring's.
        self.counts, self.lengths, self.length_of = upload(boxes.device, self.host_counts, lengths, length_of)
        self.index = torch.arange(int(lengths[-1]), device=boxes.device)
        self.real = self.index < self.counts[:, None]

    def ellipse(self) -> Tensor:
        angle = 2 * math.pi * self.index / self.counts[:, None]
        return torch.stack([angle.cos(), angle.sin()], dim=-1) / 2

    def to_photo(self, points: Tensor) -> Tensor:
        """From box units, [instances or 1, ..., 2], to fractions of the photo."""
        shape = (-1, *[1] * (points.dim() - 2), 2)
        return self.centre.view(shape) + points * self.size.view(shape)

    def neighbours(self, points: Tensor, offset: int) -> Tensor:
        return points.gather(1, ((self.index + offset) % self.counts[:, None])[..., None].expand_as(points))

    def mean(self, values: Tensor) -> Tensor:
        """Over each ring's own vertices: [instances, vertices] to [instances]."""
        return values.where(self.real, 0).sum(dim=1) / self.counts

    def variance(self, values: Tensor) -> Tensor:
        return self.mean((values - self.mean(values)[:, None]).square())

    def normals(self, points: Tensor) -> Tensor:
        """Of unit length, and outward whichever way the ring winds."""
        tangent = self.neighbours(points, 1) - self.neighbours(points, -1)
        normal = torch.stack([tangent[..., 1], -tangent[..., 0]], dim=-1)
        signed_area = self.mean((points * normal).sum(dim=-1))
        return F.normalize(normal, dim=-1) * torch.where(signed_area < 0, -1, 1)[:, None, None]
