"""Cutting a rank's share of a step into micro-batches."""

from collections.abc import Sequence


def micro_batches(lengths: Sequence[int], budget: int) -> list[list[int]]:
    """Rows, by their positions in `lengths`, longest first.

    A micro-batch is padded to its longest row, and stays within `budget` tokens unless that row alone exceeds it.
    """
    batches: list[list[int]] = []
    for row in sorted(range(len(lengths)), key=lambda row: -lengths[row]):
        if not batches or (len(batches[-1]) + 1) * lengths[batches[-1][0]] > budget:
            batches.append([])
        batches[-1].append(row)
    return batches
