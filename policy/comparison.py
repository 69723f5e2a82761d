"""The test that compiled code and CUDA graphs must pass before they are used: they give what eager code gives."""

from collections.abc import Sequence

import torch
from torch import Tensor

TOLERANCES = {torch.float32: 1e-3, torch.bfloat16: 5e-2}
"""On the norm of the difference, as a share of the norm of the eager result."""
SLACK_FOR_ONE = 4
"""A single tensor among several may be this many times further off than all of them together."""
NOISE_SHARE = 0.01
"""Of the norm of all the tensors. One that is smaller may be nothing but rounding, as a key bias's gradient is."""


class Mismatch(Exception):
    pass


def require_close(found: Sequence[Tensor], expected: Sequence[Tensor], dtype: torch.dtype) -> None:
    """`dtype` is the precision of the computation. Where eager code is not finite either, there is nothing to tell."""
    pairs = [(one.detach().float(), other.detach().float()) for one, other in zip(found, expected, strict=True)]
    errors = torch.stack([(one - other).norm() for one, other in pairs])
    norms = torch.stack([other.norm() for _, other in pairs])
    if not norms.isfinite().all() or not errors.any():
        return
    together = float(errors.norm() / norms.norm())
    worst = float((errors / norms.clamp(min=NOISE_SHARE * norms.norm())).max())
    for error, tolerance in ((together, TOLERANCES[dtype]), (worst, SLACK_FOR_ONE * TOLERANCES[dtype])):
        if not error <= tolerance:
            raise Mismatch(f"its results differ from the eager ones by {error:.2%}")


def one_line(error: Exception) -> str:
    """What a run says of a failure that it goes on from."""
    lines = str(error).strip().splitlines() or [""]
    return lines[0] if isinstance(error, Mismatch) else f"{type(error).__name__}: {lines[0]}"
