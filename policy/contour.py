"""The contour policy: cycles of observing and acting that take an ellipse to an object's outline."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from contour_rl.policy.config import ContourConfig
from contour_rl.policy.eass import Candidates, NormalSampler, Router, Routing, describe_state
from contour_rl.policy.execution import Execution
from contour_rl.policy.gad import ActionDecoder, Surroundings
from contour_rl.policy.layers import mlp
from contour_rl.policy.pixels import PixelFeatures, PixelMaps
from contour_rl.policy.readout import Readout
from contour_rl.policy.rings import Rings, vertex_counts
from contour_rl.policy.transfer import upload


@dataclass(frozen=True)
class Scene:
    """All that does not change as the rings move."""

    rings: Rings
    photo_sizes: Tensor
    pixels: PixelMaps
    candidates: Candidates
    surroundings: Surroundings


@dataclass(frozen=True)
class Evolution:
    path: Tensor
    """[instances, 1 + cycles * chunk, vertices, 2] in box units, from the ellipse on."""
    means: Tensor
    """[instances, cycles, vertices, chunk, 2]"""
    actions: Tensor
    """As `means`: what was executed."""
    routings: list[Routing]
    """By cycle."""

    @property
    def routes(self) -> Tensor:
        return torch.stack([routing.routes for routing in self.routings], dim=1)

    def log_probs(self, deviation: float) -> Tensor:
        """Of each decision, which is one vertex at one step: [instances, cycles, vertices, chunk]."""
        squares = ((self.actions.detach() - self.means) / deviation).square().sum(dim=-1)
        return -squares / 2 - math.log(2 * math.pi * deviation**2)


class ContourHead(nn.Module):
    def __init__(
        self,
        config: ContourConfig,
        language_width: int,
        patch_width: int,
        blocks: int,
        supervised_steps: int,
        execution: Execution,
    ) -> None:
        super().__init__()
        self.config = config
        self.supervised_steps = supervised_steps
        self.pixels = PixelFeatures(config, language_width, patch_width, execution)
        self.sampler = NormalSampler(config)
        self.router = Router(config, language_width, blocks)
        self.decoder = ActionDecoder(config, language_width, execution)
        self.distance = mlp(config.channels, config.channels, 1)  # Stage II's auxiliary head.

    def observe(self, readout: Readout, counts: Tensor | None = None) -> Scene:
        """A replay gives the `counts` of vertices that were used, on the host."""
        counts = vertex_counts(readout.boxes, readout.photo_sizes, self.config) if counts is None else counts
        boxes, photo_sizes = upload(readout.features.device, readout.boxes.numpy(), readout.photo_sizes.numpy())
        rings, candidates = Rings(boxes, counts), self.router.candidates(readout)
        pixels = self.pixels(readout)
        return Scene(rings, photo_sizes, pixels, candidates, self.decoder.surroundings(readout, pixels, rings))

    def evolve(
        self,
        scene: Scene,
        *,
        noise: Tensor | None = None,
        calm: Evolution | None = None,
        actions: Tensor | None = None,
        routes: Tensor | None = None,
    ) -> Evolution:
        """Execute the means; or the means plus `noise`; or, to replay, the given `actions` and `routes`.

        Every evolution of a scene opens with the same decision, so a `calm` one saves computing it again.
        No gradient flows from one cycle into the one before.
        """
        start = scene.rings.ellipse()
        moved = torch.zeros_like(start)
        path, means, taken, routings = [start[:, None]], [], [], []
        for cycle in range(self.config.cycles):
            if calm is not None and cycle == 0:
                mean, routing = calm.means[:, 0], calm.routings[0]
            else:
                mean, routing = self._decide(scene, start, moved, cycle, None if routes is None else routes[:, cycle])
            action = mean if noise is None else mean + noise[:, cycle]
            action = action if actions is None else actions[:, cycle]
            travel = self.config.step_bound * action.tanh().cumsum(dim=2).transpose(1, 2)
            path.append(start[:, None] + travel)
            start, moved = path[-1][:, -1].detach(), travel[:, -1].detach()
            means.append(mean)
            taken.append(action)
            routings.append(routing)
        return Evolution(torch.cat(path, dim=1), torch.stack(means, dim=1), torch.stack(taken, dim=1), routings)

    def _decide(
        self, scene: Scene, points: Tensor, moved: Tensor, cycle: int, routes: Tensor | None
    ) -> tuple[Tensor, Routing]:
        progress = cycle / max(1, self.config.cycles - 1)
        seen, moved = (points, moved) if self.config.observe_again else (scene.rings.ellipse(), 0 * moved)
        descriptor = describe_state(scene.rings, seen, moved, scene.photo_sizes, progress)
        routing = self.router(scene.candidates, descriptor, cycle, self.supervised_steps, routes)
        profiles = self.sampler(scene.pixels, scene.rings, seen)
        coordinates = torch.cat([2 * points, 2 * scene.rings.to_photo(points) - 1], dim=-1)
        return self.decoder(profiles, coordinates, cycle, scene.surroundings, routing.states), routing
