"""The SSVG head: one box and one mask, straight from the visual grid and the expression's states."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from contour_rl.data.answers import MIN_SIDE
from contour_rl.policy.config import SsvgConfig
from contour_rl.policy.grids import Grids, Places
from contour_rl.policy.layers import Attention, Encoder, masked_mean, mlp, projection
from contour_rl.policy.phrases import Phrases
from contour_rl.policy.pixels import ShapeFeatures
from contour_rl.policy.views import View
from contour_rl.policy.vscv import Verifier

WORD_PLACES = 64
"""Later tokens share the last."""

UPSAMPLING = 4
"""Cells of the mask along each side of an image token."""
MASK_PRIOR = -2.0
"""Most of a photo is ground."""


@dataclass(frozen=True)
class Refined:
    grids: Grids
    plain: Grids
    """Before refinement, for the verifier. In the refined ones it learns to read the subject off the gains."""
    subject_map: Tensor
    """[expressions, image tokens]"""
    context_map: Tensor
    words: Tensor
    """[expressions, tokens, width]"""


class Refinement(nn.Module):
    """Structure-guided feature refinement (SSFR): raise what looks like the subject, and lower its context."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.keys = nn.ModuleList(nn.Linear(width, width, bias=False) for _ in range(2))
        self.strengths = nn.Parameter(torch.full((2,), 0.1))

    def forward(self, grids: Grids, words: Tensor, phrases: Phrases) -> Refined:
        subject, context = (
            ((key(grids.states) @ masked_mean(words, mask)[..., None]) / math.sqrt(words.shape[-1])).float().sigmoid()
            * mask.any(dim=1)[:, None, None]
            for key, mask in zip(self.keys, (phrases.subject, phrases.context), strict=True)
        )
        states = grids.states * (1 + self.strengths[0] * subject - self.strengths[1] * context)
        return Refined(grids.holding(states), grids, subject[..., 0], context[..., 0], words)


class SsvgHead(nn.Module):
    def __init__(self, config: SsvgConfig, language_width: int, supervised_steps: int) -> None:
        super().__init__()
        self.config, self.supervised_steps, width = config, supervised_steps, config.width
        self.visual, self.text = projection(language_width, width), projection(language_width, width)
        self.shapes = ShapeFeatures(config.stem, width) if config.stem else None
        self.refinement = Refinement(width) if config.refine else None
        self.queries = nn.Parameter(0.5 * torch.randn(2, width))
        self.read_text = Attention(width, config.heads)
        self.places = Places(width)
        self.word_embedding = nn.Parameter(0.1 * torch.randn(WORD_PLACES, width))
        self.fusion = Encoder(width, config.heads, config.layers)
        self.box = nn.Sequential(mlp(width, width, width), nn.GELU(), nn.Linear(width, 4))
        self.mask_query = mlp(width, width, width // 4)
        self.upsample = mlp(width, width, UPSAMPLING**2 * (width // 4))
        self.verifier = Verifier(config, language_width) if config.verify else None

    def refine(self, images: Sequence[Tensor], views: Sequence[View], rows: Sequence[int], phrases: Phrases) -> Refined:
        """`images` are the VLIM's states for each view, and `rows` give the view of each phrase."""
        states = self.visual(torch.cat(list(images)).float())
        if self.shapes is not None:
            states = states + torch.cat(self.shapes(views))
        grids, words = Grids.of(states.split(list(map(len, images))), views, rows), self.text(phrases.states)
        if self.refinement is None:
            blank = torch.zeros_like(grids.states[..., 0])
            return Refined(grids, grids, blank, blank, words)
        return self.refinement(grids, words, phrases)

    def forward(self, refined: Refined, phrases: Phrases) -> tuple[Tensor, Tensor]:
        """Boxes as fractions of the photo, and the logits of the masks, [expressions, image tokens, cells of one]."""
        grids, words = refined.grids, refined.words
        queries = self.read_text(self.queries.expand(len(words), -1, -1), phrases.real[:, None, None], words)
        order = torch.arange(words.shape[1], device=words.device).clamp(max=WORD_PLACES - 1)
        parts = queries, words + F.embedding(order, self.word_embedding), grids.states + self.places(grids.centres)
        real = F.pad(torch.cat([phrases.real, grids.real], dim=1), (2, 0), value=True)
        fused = self.fusion(torch.cat(parts, dim=1), real)

        cells = self.upsample(fused[:, -grids.real.shape[1] :]).unflatten(-1, (UPSAMPLING**2, -1))
        logits = (cells * self.mask_query(fused[:, 1])[:, None, None]).sum(dim=-1).float() + MASK_PRIOR
        with torch.autocast(words.device.type, enabled=False):
            centre, size = self.box(fused[:, 0].float()).sigmoid().chunk(2, dim=-1)
        return torch.cat([centre - size / 2 - MIN_SIDE, centre + size / 2 + MIN_SIDE], dim=-1), logits

    def to_picture(self, cells: Tensor, grid: tuple[int, int]) -> Tensor:
        """One expression's [image tokens, cells] as [height, width]."""
        return F.pixel_shuffle(cells[: math.prod(grid)].T.unflatten(1, grid), UPSAMPLING)[0]

    def to_cells(self, picture: Tensor) -> Tensor:
        return F.pixel_unshuffle(picture[None], UPSAMPLING).flatten(1).T
