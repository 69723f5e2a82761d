"""Visual-semantic consistency verification (VSCV): rebuild the subject from what is in a box."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from contour_rl.policy.config import SsvgConfig
from contour_rl.policy.grids import Grids
from contour_rl.policy.layers import Attention, Encoder, masked_mean, projection
from contour_rl.policy.phrases import Phrases
from contour_rl.policy.rings import grid_points

ROI_SIDE = 7


class Verifier(nn.Module):
    """It reads words as input embeddings, and never the subject's. Contextual states would give the subject away."""

    def __init__(self, config: SsvgConfig, language_width: int) -> None:
        super().__init__()
        width = config.width
        self.text = projection(language_width, width)
        self.place_embedding = nn.Parameter(0.1 * torch.randn(ROI_SIDE**2 + 1, width))
        self.no_context = nn.Parameter(torch.randn(width))
        self.read_box = Attention(width, config.heads)
        self.encoder = Encoder(width, config.heads, layers=1)
        self.subject = nn.Linear(width, language_width)

    def forward(self, grids: Grids, boxes: Tensor, phrases: Phrases) -> Tensor:
        """The rebuilt subjects, of unit length."""
        corner, size = boxes[:, None, :2], boxes[:, None, 2:] - boxes[:, None, :2]
        inside = grids.sample(corner + size * (grid_points(ROI_SIDE, 1, boxes.device) + 0.5))
        seen = torch.cat([inside, masked_mean(grids.states, grids.real)[:, None]], dim=1) + self.place_embedding

        # Words get no positions, so no gap shows where the subject was, or how long.
        others = phrases.real & ~phrases.subject
        words = self.text(phrases.embeddings)
        asking = torch.cat([self.no_context.expand(len(words), 1, -1), words], dim=1)
        asks = torch.cat([~phrases.context.any(dim=1, keepdim=True), phrases.context], dim=1)
        proxy = masked_mean(self.read_box(asking, None, seen), asks)
        rebuilt = self.encoder(torch.cat([proxy[:, None], words], dim=1), F.pad(others, (1, 0), value=True))[:, 0]
        return F.normalize(self.subject(rebuilt).float(), dim=-1)

    def similarity(self, grids: Grids, boxes: Tensor, phrases: Phrases) -> Tensor:
        """The cosine between each rebuilt subject and the true one."""
        return (self(grids, boxes, phrases) * phrases.target(phrases.subject)).sum(dim=-1)
