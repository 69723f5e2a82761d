"""Reward functions, transport and credits."""

from importlib import import_module
from typing import Any

__all__ = ["dustbin_credits"]


def __getattr__(name: str) -> Any:
    """POT is slow to import, and reading this package's config must not be."""
    if name in __all__:
        return getattr(import_module(f"{__name__}.transport"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
