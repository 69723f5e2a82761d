"""Expressions about a generated scene, with the things that each refers to."""

from collections.abc import Callable

import numpy as np

from contour_rl.data.scenes import COLOURS, SHAPES, Thing

Phrase = tuple[str, list[Thing]]

MARGIN = 8
"""A comparison of positions that is closer than this many pixels is ambiguous, and is not asked."""
EXTREMES = {"leftmost": (-1, 0), "rightmost": (1, 0), "highest": (0, -1), "lowest": (0, 1)}
RELATIONS = {"left of": (-1, 0), "right of": (1, 0), "above": (0, -1), "below": (0, 1)}


def describe(rng: np.random.Generator, things: list[Thing], count: int) -> list[Phrase]:
    """`count` different expressions."""
    phrases: dict[str, list[Thing]] = {}
    while len(phrases) < count:
        if phrase := _KINDS[rng.choice(len(_KINDS), p=_SHARES)](rng, things):
            phrases[phrase[0]] = phrase[1]
    return list(phrases.items())


def _pick(rng: np.random.Generator, things: list[Thing]) -> tuple[str, str]:
    """A colour and a shape: usually those of something present."""
    if rng.random() < 0.2:
        return str(rng.choice(list(COLOURS))), str(rng.choice(SHAPES))
    thing = things[rng.integers(len(things))]
    return thing.colour, thing.shape


def _by_colour(rng: np.random.Generator, things: list[Thing]) -> Phrase:
    colour, _ = _pick(rng, things)
    return f"all {colour} things", [thing for thing in things if thing.colour == colour]


def _by_shape(rng: np.random.Generator, things: list[Thing]) -> Phrase:
    _, shape = _pick(rng, things)
    return f"all {shape}s", [thing for thing in things if thing.shape == shape]


def _by_both(rng: np.random.Generator, things: list[Thing]) -> Phrase | None:
    colour, shape = _pick(rng, things)
    found = [thing for thing in things if (thing.colour, thing.shape) == (colour, shape)]
    return (f"the {colour} {shape}", found) if len(found) <= 1 else None


def _by_extreme(rng: np.random.Generator, things: list[Thing]) -> Phrase | None:
    word = str(rng.choice(list(EXTREMES)))
    reach = np.array([thing.centre for thing in things]) @ EXTREMES[word]
    clear = (reach > reach.max() - MARGIN).sum() == 1
    return (f"the {word} thing", [things[reach.argmax()]]) if clear else None


def _by_relation(rng: np.random.Generator, things: list[Thing]) -> Phrase | None:
    words, anchor = str(rng.choice(list(RELATIONS))), things[rng.integers(len(things))]
    others = [thing for thing in things if thing is not anchor]
    reach = [(thing.centre - anchor.centre) @ RELATIONS[words] for thing in others]
    if any(thing.colour == anchor.colour or abs(far) < MARGIN for thing, far in zip(others, reach, strict=True)):
        return None
    found = [thing for thing, far in zip(others, reach, strict=True) if far > 0]
    return f"things {words} the {anchor.colour} one", found


_KINDS: list[Callable[[np.random.Generator, list[Thing]], Phrase | None]] = [
    _by_colour,
    _by_shape,
    _by_both,
    _by_extreme,
    _by_relation,
]
_SHARES = [0.25, 0.12, 0.28, 0.17, 0.18]
