"""Cutting a rank's share of a step into micro-batches."""

from collections.abc import Sequence


def micro_batches(rows: Sequence[tuple[int, Sequence[int]]], budget: int) -> list[list[int]]:
    """`rows` gives the tokens of each photo, and of each of its items. Items are numbered through all rows.

    A micro-batch stays within `budget` unless it is one item. A row is split only if it exceeds that by itself.
    """
    pieces: list[tuple[int, list[int]]] = []
    number = 0
    for photo, items in rows:
        for index, tokens in enumerate(items):
            length, own = pieces.pop() if index and pieces[-1][0] + tokens <= budget else (photo, [])
            pieces.append((length + tokens, [*own, number]))
            number += 1
    batches: list[list[int]] = []
    room = 0
    for length, own in sorted(pieces, key=lambda piece: -piece[0]):
        if length > room:
            batches.append([])
            room = budget
        batches[-1] += own
        room -= length
    return batches
