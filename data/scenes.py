"""Generated scenes: overlapping, non-convex shapes on textured ground, many split by a pole."""

from dataclasses import dataclass

import numpy as np
from PIL import Image

from contour_rl.data import masks
from contour_rl.data.outlines import signed_area

SIDE = 112
COLOURS = {
    "red": (215, 50, 45),
    "green": (50, 170, 70),
    "blue": (50, 90, 220),
    "yellow": (235, 210, 50),
    "purple": (165, 65, 200),
    "cyan": (70, 205, 215),
}
SHAPES = ("blob", "star", "moon", "ring", "snake")
LEAST_VISIBLE = 0.6
"""The share of an object that the frame and what is in front of it must leave in view."""

_PIXELS = np.stack(np.meshgrid(np.arange(SIDE) + 0.5, np.arange(SIDE) + 0.5), axis=-1).astype(np.float32)


@dataclass
class Thing:
    colour: str
    shape: str
    centre: np.ndarray
    whole_area: float
    visible: np.ndarray


def draw_scene(rng: np.random.Generator) -> tuple[Image.Image, list[Thing]]:
    things = _place(rng, count=int(rng.integers(1, 7)))
    stripes = np.sin(_PIXELS @ rng.normal(0, 0.5, 2).astype(np.float32))[..., None]
    pixels = rng.uniform(80, 150) + _clouds(rng, 22) + 10 * stripes
    mottle = _clouds(rng, 12)
    for thing in things:
        paint = rng.uniform(0.75, 1.1) * np.array(COLOURS[thing.colour]) + rng.normal(0, 8, 3)
        pixels[thing.visible] = paint + mottle[thing.visible]
    for _ in range(rng.integers(3)):
        turn = rng.uniform(0, np.pi)
        across = (_PIXELS - things[rng.integers(len(things))].centre) @ (np.cos(turn), np.sin(turn))
        pole = np.abs(across - rng.normal(0, 4)) < rng.uniform(1.5, 4)
        if _leaves_in_view(pole, things):
            pixels[pole] = rng.uniform(20, 200)
            for thing in things:
                thing.visible &= ~pole
    pixels += 6 * rng.standard_normal(pixels.shape, dtype=np.float32)
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8)), things


def _place(rng: np.random.Generator, count: int) -> list[Thing]:
    """Up to `count` things, back to front."""
    things: list[Thing] = []
    for _ in range(20 * count):
        shape, radius = str(rng.choice(SHAPES)), rng.uniform(15, 27)
        centre = rng.uniform(0.8 * radius, SIDE - 0.8 * radius, 2)
        if any(np.linalg.norm(centre - thing.centre) < 20 for thing in things):
            continue
        outline = centre + radius * rng.uniform(0.85, 1.15, 2) * _outline(rng, shape)
        covered = masks.decode(masks.from_polygons([outline], SIDE, SIDE))
        whole_area = abs(signed_area(outline))
        if covered.sum() < LEAST_VISIBLE * whole_area or not _leaves_in_view(covered, things):
            continue
        for thing in things:
            thing.visible &= ~covered
        things.append(Thing(str(rng.choice(list(COLOURS))), shape, centre, whole_area, covered))
        if len(things) == count:
            break
    return things


def _leaves_in_view(covered: np.ndarray, things: list[Thing]) -> bool:
    return all((thing.visible & ~covered).sum() >= LEAST_VISIBLE * thing.whole_area for thing in things)


def _outline(rng: np.random.Generator, shape: str) -> np.ndarray:
    """A polygon of about unit radius. It is built as complex numbers."""
    if shape == "star":
        arms = int(rng.integers(4, 8))
        radii = np.stack([rng.uniform(0.8, 1.25, arms), rng.uniform(0.22, 0.4, arms)], axis=1).ravel()
        points = radii * np.exp(1j * np.pi * (np.arange(2 * arms) + rng.normal(0, 0.12, 2 * arms)) / arms)
    elif shape == "moon":
        back = np.exp(1j * np.linspace(0.25 * np.pi, 1.75 * np.pi, 24))
        sweep = np.linspace(0, np.pi, 14)[1:-1]
        hollow = back[0].real - rng.uniform(1, 1.3) * np.sin(sweep) - 1j * back[0].imag * np.cos(sweep)
        points = np.concatenate([back, hollow])
    elif shape == "snake":
        along = np.linspace(-1, 1, 24)
        spine = along + 1j * rng.uniform(0.3, 0.55) * np.sin(rng.uniform(3, 4.5) * along + rng.uniform(0, 2 * np.pi))
        side = 1j * rng.uniform(0.14, 0.2) * np.exp(1j * np.angle(np.gradient(spine)))
        points = np.concatenate([spine + side, (spine - side)[::-1]])
    else:
        angle, waves = np.linspace(0, 2 * np.pi, 40), np.arange(2, 6)[:, None]
        ripple = rng.normal(0, 0.25, (4, 1)) / waves * np.cos(waves * angle + rng.uniform(0, 2 * np.pi, (4, 1)))
        points = 0.8 * (1 + ripple.sum(axis=0)) * np.exp(1j * angle)
        if shape == "ring":
            points = np.concatenate([points, rng.uniform(0.5, 0.65) * points[::-1]])
    points = points * np.exp(1j * rng.uniform(0, 2 * np.pi))
    return np.stack([points.real, points.imag], axis=1)


def _clouds(rng: np.random.Generator, strength: float) -> np.ndarray:
    """Smooth coloured noise around zero, [SIDE, SIDE, 3]."""
    coarse = 128 + strength * (rng.standard_normal((8, 8, 1)) + 0.4 * rng.standard_normal((8, 8, 3)))
    image = Image.fromarray(coarse.clip(0, 255).astype(np.uint8)).resize((SIDE, SIDE), Image.Resampling.BICUBIC)
    return np.asarray(image, dtype=np.float32) - 128
