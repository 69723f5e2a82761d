"""Independent random streams, each a function of its purpose and its place in the run."""

import zlib

import numpy as np


def stream(purpose: str, seed: int, *place: int) -> np.random.Generator:
    """The same arguments give the same draws in any process, so no random state is ever saved."""
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(zlib.crc32(purpose.encode()), *place)))
