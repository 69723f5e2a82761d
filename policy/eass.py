"""Evolution-aware semantic scheduling (EASS): what each cycle observes of the photo and of the expression."""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from contour_rl.policy.config import ContourConfig
from contour_rl.policy.layers import masked_mean, mlp, take
from contour_rl.policy.pixels import PixelMaps
from contour_rl.policy.readout import Readout
from contour_rl.policy.rings import Rings

PROFILE_REACH = 0.25
DESCRIPTOR_SIZE = 7
PRIOR_STRENGTH, PRIOR_WIDTH = 4.0, 0.25


class NormalSampler(nn.Module):
    """Spatial visual sampling: the pixel features along each vertex's outward normal."""

    def __init__(self, config: ContourConfig) -> None:
        super().__init__()
        self.samples = config.profile_samples
        self.project = nn.Linear(config.profile_samples * config.channels, config.width)

    def forward(self, pixels: PixelMaps, rings: Rings, points: Tensor) -> Tensor:
        reach = torch.linspace(-PROFILE_REACH, PROFILE_REACH, self.samples, device=points.device) * (self.samples > 1)
        probes = points[:, :, None] + reach[:, None] * rings.normals(points)[:, :, None]
        return self.project(pixels.sample(rings.to_photo(probes)).flatten(2))


def describe_state(rings: Rings, points: Tensor, moved: Tensor, photo_sizes: Tensor, progress: float) -> Tensor:
    """The router's view of each ring, [instances, 7]. `moved` is each vertex's displacement in the last cycle."""
    width, height = (rings.size * photo_sizes).unbind(dim=-1)
    radius, travel = points.norm(dim=-1), moved.norm(dim=-1)
    numbers = [
        (width / height).log(),
        rings.size.prod(dim=-1).log(),
        rings.counts / 128,
        rings.variance(radius).sqrt() / rings.mean(radius),
        torch.full_like(width, progress),
        rings.mean(travel),
        travel.where(rings.real, 0).amax(dim=1),
    ]
    return torch.stack(numbers, dim=-1)


@dataclass(frozen=True)
class Candidates:
    keys: Tensor
    """[instances, blocks, router width]"""
    states: list[Tensor]
    """By slot: every block's expression states through that slot's MLP, [queries, blocks, tokens, width]."""
    query_of: Tensor


@dataclass(frozen=True)
class Routing:
    routes: Tensor
    """[instances, layers]: the block that each layer reads."""
    probabilities: Tensor
    """[instances, layers, blocks]"""
    states: list[Tensor]
    """By layer, [instances, tokens, width]."""


class Router(nn.Module):
    """Multimodal semantic routing: each (cycle, layer) slot picks one language-model block for each instance."""

    def __init__(self, config: ContourConfig, language_width: int, blocks: int) -> None:
        super().__init__()
        self.layers, self.prior_steps = config.layers, config.prior_steps
        slots, width = config.cycles * config.layers, config.router_width
        self.norm = nn.LayerNorm(language_width)
        self.block_embedding = nn.Parameter(0.02 * torch.randn(blocks, language_width))
        self.key = mlp(language_width, config.width, width)
        self.slot_query = nn.Parameter(torch.randn(slots, width) / math.sqrt(width))
        self.state_query = mlp(DESCRIPTOR_SIZE, width, width, silent=True)
        self.slot_mlps = nn.ModuleList(mlp(language_width, config.width, config.width) for _ in range(slots))

    def candidates(self, readout: Readout) -> Candidates:
        """What all cycles share. The slots' MLPs run once an expression, not once an instance."""
        states = self.norm(readout.expression_states)
        keys = self.key(masked_mean(states, readout.expression_mask[:, None]) + self.block_embedding)
        keys = take(F.normalize(keys.float(), dim=-1), readout.query_of)
        return Candidates(keys, [slot(states).float() for slot in self.slot_mlps], readout.query_of)

    def forward(
        self, candidates: Candidates, descriptor: Tensor, cycle: int, supervised_steps: int, routes: Tensor | None
    ) -> Routing:
        """The forward pass takes the argmax, or `routes` in a replay. The backward pass takes the softmax."""
        slots = slice(cycle * self.layers, (cycle + 1) * self.layers)
        queries = F.normalize(self.slot_query[slots] + self.state_query(descriptor)[:, None], dim=-1)
        logits = (queries @ candidates.keys.mT).float() + self._prior(supervised_steps)[slots]
        probabilities = logits.softmax(dim=-1)
        routes = logits.argmax(dim=-1) if routes is None else routes
        weights = F.one_hot(routes, logits.shape[-1]) + (probabilities - probabilities.detach())
        states = [
            torch.einsum("nb,nbtd->ntd", weights[:, layer], take(by_block, candidates.query_of))
            for layer, by_block in enumerate(candidates.states[slots])
        ]
        return Routing(routes, probabilities, states)

    def _prior(self, supervised_steps: int) -> Tensor:
        """Early slots lean to early blocks, until a cosine takes the prior away."""
        slot, block = (torch.linspace(0, 1, len(p), device=p.device) for p in (self.slot_query, self.block_embedding))
        fade = (1 + math.cos(math.pi * min(1, supervised_steps / self.prior_steps))) / 2
        return fade * PRIOR_STRENGTH * torch.exp(-((slot[:, None] - block) / PRIOR_WIDTH).square() / 2)
