"""Means that are gathered in pieces, over micro-batches and workers."""

from collections.abc import Iterable
from typing import SupportsFloat


class Tally:
    def __init__(self, parts: Iterable["Tally"] = ()) -> None:
        self._sums: dict[str, tuple[float, float]] = {}
        for part in parts:
            for name, (total, count) in part._sums.items():
                self.add(name, total, count)

    def add(self, name: str, total: SupportsFloat, count: float = 1) -> None:
        """Count in `count` values that add up to `total`."""
        before = self._sums.get(name, (0.0, 0.0))
        self._sums[name] = (before[0] + float(total), before[1] + count)

    def means(self) -> dict[str, float]:
        return {name: total / count for name, (total, count) in sorted(self._sums.items()) if count}
