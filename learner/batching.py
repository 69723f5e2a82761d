"""Dealing a step's photos to ranks, and cutting each rank's share into micro-batches."""

from collections.abc import Sequence


def micro_batches(lengths: Sequence[int], budget: int, rank: int, world: int) -> list[list[int]]:
    """This rank's rows, by their positions in `lengths`.

    Rows go to the least loaded rank, longest first. A micro-batch is padded to its longest row, and stays within
    `budget` tokens unless that row alone exceeds it.
    """
    loads = [0] * world
    batches: list[list[int]] = []
    for row in sorted(range(len(lengths)), key=lambda row: -lengths[row]):
        taker = loads.index(min(loads))
        loads[taker] += lengths[row]
        if taker != rank:
            continue
        if not batches or (len(batches[-1]) + 1) * lengths[batches[-1][0]] > budget:
            batches.append([])
        batches[-1].append(row)
    return batches
