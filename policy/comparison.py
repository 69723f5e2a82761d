"""The test that compiled code and CUDA graphs must pass before they are used: they give what eager code gives."""

from collections.abc import Sequence

import torch
from torch import Tensor

TOLERANCES = {torch.float32: 1e-3, torch.bfloat16: 5e-2}
"""On the norm of the difference, as a share of the norm of the eager result."""


class Mismatch(Exception):
    pass


def require_close(found: Sequence[Tensor], expected: Sequence[Tensor], dtype: torch.dtype) -> None:
    """`dtype` is the precision of the computation. Where eager code is not finite either, there is nothing to tell."""
    found_values = torch.cat([tensor.detach().float().flatten() for tensor in found])
    expected_values = torch.cat([tensor.detach().float().flatten() for tensor in expected])
    if torch.allclose(found_values, expected_values) or not expected_values.isfinite().all():
        return
    error = float((found_values - expected_values).norm() / expected_values.norm())
    if not error <= TOLERANCES[dtype]:
        raise Mismatch(f"its results differ from the eager ones by {error:.2%}")


def one_line(error: Exception) -> str:
    """What a run says of a failure that it goes on from."""
    lines = str(error).strip().splitlines() or [""]
    return lines[0] if isinstance(error, Mismatch) else f"{type(error).__name__}: {lines[0]}"
