"""Means that are gathered in pieces, over micro-batches and workers."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, SupportsFloat

if TYPE_CHECKING:
    from torch import Tensor


class Tally:
    def __init__(self, parts: Iterable["Tally"] = ()) -> None:
        self._sums: dict[str, tuple[float, float]] = {}
        self._unread: list[tuple[str, Tensor, float]] = []
        for part in parts:
            part.read_tensors()
            for name, (total, count) in part._sums.items():
                self.add(name, total, count)

    def add(self, name: str, total: SupportsFloat, count: float = 1) -> None:
        """Count in `count` values that add up to `total`."""
        before = self._sums.get(name, (0.0, 0.0))
        self._sums[name] = (before[0] + float(total), before[1] + count)

    def add_tensor(self, name: str, total: "Tensor", count: float = 1) -> None:
        """As `add`, but `total` stays on its device for now, because reading it would wait for the GPU."""
        self._unread.append((name, total.detach(), count))

    def read_tensors(self) -> None:
        """Read all totals that are still tensors, in one transfer."""
        if not self._unread:
            return
        import torch

        totals = torch.stack([total for _, total, _ in self._unread]).tolist()
        for (name, _, count), total in zip(self._unread, totals, strict=True):
            self.add(name, total, count)
        self._unread.clear()

    def means(self) -> dict[str, float]:
        self.read_tensors()
        return {name: total / count for name, (total, count) in sorted(self._sums.items()) if count}
