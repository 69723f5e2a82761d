"""Reward functions, transport and credits."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from contour_rl.reward.transport import dustbin_credits
    from contour_rl.reward.view import RolloutView

__all__ = ["RolloutView", "dustbin_credits"]


def __getattr__(name: str) -> Any:
    """POT is slow to import, and reading this package's config must not be."""
    if name in __all__:
        return getattr(import_module(f"{__name__}.{'view' if name == 'RolloutView' else 'transport'}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
