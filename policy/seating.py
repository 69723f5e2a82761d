"""Who attends to whom. Tokens are one flat list with no padding, and sit at tables for attention alone."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

SEATS = 64
ALIGNMENT = 16
"""CUDA's attention copies a mask whose rows are not a multiple of this long."""


@dataclass(frozen=True)
class Seating:
    cells: Tensor
    """Each token's seat, among the flattened [tables, seats]."""
    keys: Tensor
    """The tokens that each table is shown, as the flattened [tables, keys]."""
    visible: Tensor
    """[tables, seats, keys]. Every seat sees something."""

    @classmethod
    def of_trees(cls, last: np.ndarray, device: torch.device) -> "Seating":
        """For trees in depth-first order, with each token's `last` descendant.

        A run of tokens sees only itself and the ancestors of its first, so the cost follows the trees' depth and not
        their size.
        """
        count = len(last)
        shown = [np.flatnonzero(last[: first + SEATS] >= first) for first in range(0, count, SEATS)]
        table = np.full((len(shown), -(-max(map(len, shown)) // ALIGNMENT) * ALIGNMENT), -1)
        for row, own in zip(table, shown, strict=True):
            row[: len(own)] = own
        keys, ends = torch.from_numpy(np.stack([table.clip(min=0), np.where(table < 0, -1, last[table])])).to(device)
        seated = torch.arange(len(shown) * SEATS, device=device).clamp(max=count - 1).view(-1, SEATS, 1)
        visible = (keys[:, None] <= seated) & (seated <= ends[:, None])
        return cls(torch.arange(count, device=device), keys.flatten(), visible)
