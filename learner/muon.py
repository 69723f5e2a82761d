"""Muon on top of Adam. ZeRO cuts gradients into flat shards, but after a step every rank has the whole update."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import torch
from torch import nn


@contextmanager
def orthogonalised(matrices: Mapping[str, Sequence[nn.Parameter]], rates: Mapping[str, float]) -> Iterator[None]:
    """Replace the change that the block makes to each matrix by the nearest orthogonal one, at its branch's rate.

    A convolution's kernel counts as a matrix. Adam has supplied the momentum, so there is no more state to save.
    """
    before = {
        branch: [matrix.detach().flatten(1).clone() for matrix in own]
        for branch, own in matrices.items()
        if own and rates[branch]
    }
    yield
    for branch, copies in before.items():
        rate = rates[branch]
        for copy, matrix in zip(copies, matrices[branch], strict=True):
            copy.grad = (copy - matrix.detach().flatten(1)) / rate
        torch.optim.Muon(copies, rate, weight_decay=0, momentum=0, adjust_lr_fn="match_rms_adamw").step()
        for copy, matrix in zip(copies, matrices[branch], strict=True):
            matrix.data.copy_(copy.view_as(matrix))
