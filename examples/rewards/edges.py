"""Match as DECT does, but trust a contour more where it lies on an edge in the photo.

contour-rl train tiny reward=examples/rewards/edges.py:OnEdges
"""

import numpy as np
import torch

from contour_rl.reward import RolloutView


class OnEdges:
    def __init__(self) -> None:
        """Runs once in each reward worker. This model is a Sobel filter: load yours here."""
        sobel = torch.outer(torch.tensor([1.0, 2, 1]), torch.tensor([-1.0, 0, 1])) / 4
        self.model = torch.nn.Conv2d(1, 2, 3, padding=1, padding_mode="replicate", bias=False).requires_grad_(False)
        self.model.weight.copy_(torch.stack([sobel, sobel.T])[:, None])

    def __call__(self, rollout: RolloutView) -> np.ndarray:
        """A quality for each pair of an instance and a target, from which the transport makes the credits."""
        channels = torch.tensor(np.array(rollout.photo)).permute(2, 0, 1)[:, None] / 255
        strength = self.model(channels).norm(dim=1).amax(dim=0).clamp(max=0.25).numpy() / 0.25
        pixels = (contour.astype(int).clip(0, np.subtract(rollout.size, 1)) for contour in rollout.contours)
        on_edges = np.array([strength[own[:, 1], own[:, 0]].mean() for own in pixels])
        return rollout.ious * (0.5 + 0.5 * on_edges[:, None])
