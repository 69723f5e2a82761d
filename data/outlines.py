"""From a mask to the single closed ring that a contour should become. Points are (x, y) in pixels."""

import contourpy
import numpy as np
from scipy.spatial import KDTree

SPECK = 0.005
"""Parts and holes under this share of the largest part are not worth the vertices that a bridge takes."""
PHASES = 4
"""Places between two vertices at which an aligned ring may begin."""


def signed_area(ring: np.ndarray) -> float:
    following = np.roll(ring, -1, axis=0)
    return float(ring[:, 0] @ following[:, 1] - ring[:, 1] @ following[:, 0]) / 2


def trace(dense: np.ndarray) -> list[np.ndarray]:
    """The edge of each part and each hole, with points at most a pixel apart. Holes wind the other way."""
    rows, columns = np.flatnonzero(dense.any(axis=1)), np.flatnonzero(dense.any(axis=0))
    crop = np.pad(dense[rows[0] : rows[-1] + 1, columns[0] : columns[-1] + 1], 1)
    lines = contourpy.contour_generator(z=crop, line_type="Separate").lines(0.5)
    return [np.asarray(line)[:-1] + np.array([columns[0], rows[0]]) - 0.5 for line in lines]


def bridge(loops: list[np.ndarray]) -> np.ndarray:
    """Join parts and holes into one ring by bridges of no width, shortest first."""
    sized = sorted(((abs(signed_area(loop)), loop) for loop in loops), key=lambda pair: -pair[0])
    ring, *rest = (loop for size, loop in sized if size >= SPECK * sized[0][0])
    while rest:
        tree = KDTree(ring)
        gaps = [tree.query(loop) for loop in rest]
        nearest = int(np.argmin([distances.min() for distances, _ in gaps]))
        distances, anchors = gaps[nearest]
        entry = distances.argmin()
        loop = np.roll(rest.pop(nearest), -entry, axis=0)
        ring = np.concatenate([ring[: anchors[entry] + 1], loop, loop[:1], ring[anchors[entry] :]])
    return ring


def resample(ring: np.ndarray, count: int) -> np.ndarray:
    """`count` points evenly spaced along the ring."""
    closed = np.concatenate([ring, ring[:1]])
    arc = np.concatenate([[0], np.linalg.norm(np.diff(closed, axis=0), axis=1).cumsum()])
    stops = np.linspace(0, arc[-1], count, endpoint=False)
    return np.stack([np.interp(stops, arc, closed[:, axis]) for axis in (0, 1)], axis=1)


def align(ring: np.ndarray, start: np.ndarray) -> np.ndarray:
    """Resample `ring` to the vertices of `start`, begun and wound to lie nearest it in least squares."""
    fine = resample(ring, PHASES * len(start))
    by_phase, wanted = (fine @ (1, 1j)).reshape(-1, PHASES).T, np.fft.fft(start @ (1, 1j))
    # The products with every rotation of `start`, wound either way, are circular correlations.
    spectra = np.fft.fft(by_phase) * np.stack([wanted, np.roll(wanted[::-1], 1)]).conj()[:, None]
    costs = (np.abs(by_phase) ** 2).sum(axis=1, keepdims=True) - 2 * np.fft.ifft(spectra).real
    backwards, phase, offset = np.unravel_index(costs.argmin(), costs.shape)
    return fine[(phase + PHASES * (offset + (-1) ** int(backwards) * np.arange(len(start)))) % len(fine)]
