"""The terms of stage II's loss, in box units. All but the router's give one value an instance."""

import torch
import torch.nn.functional as F
from torch import Tensor

from contour_rl.policy.rings import Rings, grid_points
from contour_rl.sft.targets import REGION_EXTENT

SOFTNESS = 0.32
"""The width of the soft mask's edge, in grid cells: 0.0025 of the region on the paper's grid of 128."""
PAIRS_AT_ONCE = {"cpu": 1 << 19, "cuda": 1 << 25}
"""Of cells and edges, in the search for the nearest. A CPU is bound by its cache, and a GPU by launches."""


def trajectory(rings: Rings, path: Tensor, goal: Tensor, chunk: int) -> Tensor:
    """Step t of a chunk should be t / T of the way from the chunk's start to the goal."""
    starts = path[:, :-1:chunk, None].detach()
    shares = torch.arange(1, chunk + 1, device=path.device)[:, None, None] / chunk
    wanted = (starts + shares * (goal[:, None, None] - starts)).flatten(1, 2)
    errors = F.smooth_l1_loss(path[:, 1:], wanted, beta=0.05, reduction="none").mean(dim=-1)
    by_step = torch.arange(1, errors.shape[1] + 1, device=path.device)[:, None]
    travel = (goal - path[:, 0]).norm(dim=-1)
    by_vertex = 1 + travel / rings.mean(travel)[:, None].clamp(min=1e-6)
    return rings.mean((errors * by_step).sum(dim=1) * by_vertex) / by_step.sum() / rings.mean(by_vertex)


def region(rings: Rings, path: Tensor, truth: Tensor, chunk: int, side: int) -> Tensor:
    """1 - soft IoU at the end of each cycle, later cycles weighing more."""
    losses = []
    for points in path[:, chunk::chunk].unbind(dim=1):
        soft = (signed_distance(rings, points, side) / (SOFTNESS * REGION_EXTENT / side)).sigmoid()
        both = (soft * truth).sum(dim=1)
        losses.append(1 - both / ((soft + truth).sum(dim=1) - both).clamp(min=1e-6))
    weights = torch.arange(1, len(losses) + 1, device=path.device)
    return (torch.stack(losses, dim=1) * weights).sum(dim=1) / weights.sum()


def smoothness(rings: Rings, points: Tensor) -> Tensor:
    midpoints = (rings.neighbours(points, 1) + rings.neighbours(points, -1)) / 2
    return rings.mean((points - midpoints).abs().sum(dim=-1))


def spacing(rings: Rings, points: Tensor) -> Tensor:
    return rings.variance((rings.neighbours(points, 1) - points).norm(dim=-1))


def router(probabilities: Tensor) -> Tensor:
    """Use every block, choose firmly, and go from shallow to deep. `probabilities` is [instances, slots, blocks]."""
    usage = probabilities.mean(dim=(0, 1))
    depth = (probabilities * torch.arange(len(usage), device=usage.device)).sum(dim=-1)
    backward = (-depth.diff(dim=1)).relu().mean()
    return -0.01 * torch.special.entr(usage).sum() - 0.01 * probabilities.amax(dim=-1).mean() + 0.001 * backward


def signed_distance(rings: Rings, points: Tensor, side: int) -> Tensor:
    """From each cell of the region grid to the ring, positive inside. Only the nearest edge is differentiated."""
    cells = grid_points(side, REGION_EXTENT, points.device)
    ends = rings.neighbours(points, 1)
    with torch.no_grad():
        batch = max(1, PAIRS_AT_ONCE[points.device.type] // (len(cells) * points.shape[1]))
        parts = zip(points.split(batch), (ends - points).split(batch), rings.real.split(batch), strict=True)
        nearest = torch.cat([_nearest_edge(cells, *part) for part in parts])[..., None].expand(-1, -1, 2)
        inside = _inside(cells[:side, 0].contiguous(), points, ends, rings.real)
    offset, edge = cells - points.gather(1, nearest), (ends - points).gather(1, nearest)
    along = ((offset * edge).sum(dim=-1) / edge.square().sum(dim=-1).clamp(min=1e-12)).clamp(0, 1)
    return (offset - along[..., None] * edge).norm(dim=-1) * torch.where(inside, 1, -1)


def _nearest_edge(cells: Tensor, starts: Tensor, edges: Tensor, real: Tensor) -> Tensor:
    """Squared distances, expanded into matrix products and less the cell's own square, which is common to all."""
    lengths = edges.square().sum(dim=-1)[:, None].clamp(min=1e-12)
    reach = cells @ edges.mT - (starts * edges).sum(dim=-1)[:, None]
    along = (reach / lengths).clamp_(0, 1)
    to_start = starts.square().sum(dim=-1).masked_fill(~real, torch.inf)[:, None] - (2 * cells) @ starts.mT
    return to_start.addcmul_(along, reach.mul_(-2).addcmul_(along, lengths)).min(dim=-1).indices


def _inside(axis: Tensor, starts: Tensor, ends: Tensor, real: Tensor) -> Tensor:
    """The even-odd rule, as masks are drawn: count the edges that cross a cell's row to its left."""
    (x0, y0), (x1, y1), y = starts[:, None].unbind(dim=-1), ends[:, None].unbind(dim=-1), axis[:, None]
    crossings = (x0 + (y - y0) * (x1 - x0) / (y1 - y0)).where(((y0 > y) != (y1 > y)) & real[:, None], torch.inf)
    counts = torch.searchsorted(crossings.sort().values, axis.repeat(len(starts), len(axis), 1))
    return counts.flatten(1) % 2 == 1
