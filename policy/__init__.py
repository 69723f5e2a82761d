"""The networks: the vision-language interaction module (VLIM), its decoder and the contour head."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from contour_rl.policy.segmenter import Segmenter

__all__ = ["Segmenter"]


def __getattr__(name: str) -> Any:
    """So that reading a config does not import torch."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from contour_rl.policy.segmenter import Segmenter

    return Segmenter
