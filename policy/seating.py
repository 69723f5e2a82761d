"""Who attends to whom. Tokens are one flat list with no padding, and sit at tables for attention alone."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from contour_rl.policy.transfer import upload

SEATS = 64
ALIGNMENT = 16
"""CUDA's attention copies a mask whose rows are not a multiple of this long."""


@dataclass(frozen=True)
class Seating:
    cells: Tensor
    """Each token's seat, among the flattened [tables, seats]."""
    occupants: Tensor
    """The token in each of those seats. An empty seat names any token, and what it computes is dropped."""
    keys: Tensor
    """The tokens that each table is shown, as the flattened [tables, keys]."""
    visible: Tensor
    """[tables, seats, keys]. Every seat sees something."""

    @classmethod
    def of_tree(
        cls, last: np.ndarray, starts: Sequence[int], places: np.ndarray, key_rows: np.ndarray, device: torch.device
    ) -> "Seating":
        """For a pass over the `places`, in rising order, of a depth-first tree with each token's `last` descendant.

        `key_rows` says where each place's key is stored. A table is shown only the span of its own places and the
        ancestors of the first, so the cost follows the tree's depth and not its size. No table crosses one of the
        `starts`, where a photo begins, since it would have to be shown two photos.
        """
        by_photo = [part for part in np.split(places, np.searchsorted(places, starts)) if len(part)]
        tables = [table for part in by_photo for table in np.array_split(part, math.ceil(len(part) / SEATS))]
        shown = [np.flatnonzero(last[: table[-1] + 1] >= table[0]) for table in tables]
        keys, seated = padded_rows(shown, ALIGNMENT), padded_rows(tables)
        taken = seated.ravel() >= 0
        cells, occupants, rows, firsts, lasts, queries = upload(
            device,
            np.flatnonzero(taken),
            taken.cumsum() - 1,
            key_rows[keys.clip(min=0)].ravel(),
            keys[:, None],
            np.where(keys < 0, -1, last[keys])[:, None],
            np.maximum.accumulate(seated, axis=1)[..., None],
        )
        return cls(cells=cells, occupants=occupants, keys=rows, visible=(firsts <= queries) & (queries <= lasts))


def round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


def padded_rows(rows: Sequence[Sequence[int] | np.ndarray], multiple: int = 1) -> np.ndarray:
    """The rows as one table, filled up with -1 to a width that is a `multiple`."""
    table = np.full((len(rows), round_up(max(map(len, rows)), multiple)), -1)
    for padded, row in zip(table, rows, strict=True):
        padded[: len(row)] = row
    return table
