"""Muon on top of Adam. ZeRO cuts gradients into flat shards, but after a step every rank has the whole update."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import torch
from deepspeed import utils as zero
from torch import nn


@contextmanager
def orthogonalised(matrices: Mapping[str, Sequence[nn.Parameter]], rates: Mapping[str, float]) -> Iterator[None]:
    """Replace the change that the block makes to each matrix by the nearest orthogonal one, at its branch's rate.

    Adam has supplied the momentum, so there is no more state to save.
    """
    before = {branch: [matrix.detach().clone() for matrix in own] for branch, own in matrices.items() if own}
    yield
    for branch, copies in before.items():
        if not (rate := rates[branch]):
            continue
        for copy, matrix in zip(copies, matrices[branch], strict=True):
            copy.grad = (copy - matrix.detach()) / rate
        torch.optim.Muon(copies, rate, weight_decay=0, momentum=0, adjust_lr_fn="match_rms_adamw").step()
        for copy, matrix in zip(copies, matrices[branch], strict=True):
            matrix.data.copy_(copy)
            zero.safe_set_full_fp32_param(matrix, copy)
