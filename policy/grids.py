"""Visual grids of different shapes in one batch, each flattened and padded. Points are fractions of the photo."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from contour_rl.policy.layers import take, waves
from contour_rl.policy.views import View


@dataclass(frozen=True)
class Grids:
    states: Tensor
    """[expressions, image tokens, width]"""
    real: Tensor
    centres: Tensor
    """[expressions, image tokens, 2]"""
    sides: Tensor
    """[expressions, 1, 2]: columns and rows."""

    @classmethod
    def of(cls, states: Sequence[Tensor], views: Sequence[View], rows: Sequence[int]) -> "Grids":
        """From each view's [image tokens, width], a grid for each of `rows`, which number the views."""
        chosen = torch.tensor(rows, device=states[0].device)
        padded = pad_sequence(list(states), batch_first=True)
        sides = torch.tensor([views[row].grid[::-1] for row in rows], device=chosen.device)[:, None]
        token, columns = torch.arange(padded.shape[1], device=chosen.device), sides[..., 0]
        centres = (torch.stack([token % columns, token // columns], dim=-1) + 0.5) / sides
        return cls(take(padded, chosen).float(), token < sides.prod(dim=-1), centres, sides)

    def holding(self, states: Tensor) -> "Grids":
        return replace(self, states=states)

    def sample(self, points: Tensor) -> Tensor:
        """Bilinear samples at [expressions, points, 2]. Unlike torchvision's RoI-align, it has a gradient for them."""
        points = points.clamp(0.5 / self.sides, 1 - 0.5 / self.sides)
        x, y = (
            (1 - (points[:, :, None, axis] - self.centres[:, None, :, axis]).abs() * self.sides[..., axis, None]).relu()
            for axis in (0, 1)
        )
        return (x * y * self.real[:, None]) @ self.states


class Places(nn.Module):
    """Learned positions for a grid of any shape. They start as waves of the coordinates."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.mix = nn.Linear(width, width)
        nn.init.orthogonal_(self.mix.weight, math.sqrt(0.5))

    def forward(self, points: Tensor) -> Tensor:
        return self.mix(waves(points, self.mix.in_features // 2, top=8).flatten(-2))
