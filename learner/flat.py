"""Many parameters as views of one flat tensor, so that an optimiser step takes a few kernels and not thousands."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from contour_rl.policy.seating import round_up

ALIGNMENT = 64
"""Each parameter starts at a multiple of this many numbers, as fast kernels require."""


class FlatParameters:
    def __init__(self, parameters: Mapping[str, nn.Parameter]) -> None:
        self.parameters = dict(parameters)
        self._sizes = [round_up(parameter.numel(), ALIGNMENT) for parameter in parameters.values()]
        self.gradient = next(iter(parameters.values())).new_zeros(sum(self._sizes))
        self._gradient_views = list(self.split(self.gradient).values())
        self.weights = nn.Parameter(self.join(list(parameters.values())))
        self.bind()

    def bind(self) -> None:
        """Make the parameters views of `weights`, wherever that now is."""
        for name, view in self.split(self.weights.data).items():
            self.parameters[name].data = view

    def split(self, whole: Tensor) -> dict[str, Tensor]:
        """Each parameter's view of a tensor that is laid out as `weights` is."""
        parts = zip(self.parameters.items(), whole.split(self._sizes), strict=True)
        return {name: part[: parameter.numel()].view(parameter.shape) for (name, parameter), part in parts}

    @torch.no_grad()
    def join(self, tensors: Sequence[Tensor]) -> Tensor:
        """The inverse of `split`."""
        whole = torch.zeros_like(self.gradient)
        for view, tensor in zip(self.split(whole).values(), tensors, strict=True):
            view.copy_(tensor)
        return whole

    def accumulate(self, gradients: Sequence[Tensor | None]) -> None:
        """Add a gradient for each parameter that has one."""
        views, addends = [], []
        for view, gradient in zip(self._gradient_views, gradients, strict=True):
            if gradient is not None:
                views.append(view)
                addends.append(gradient.contiguous())  # One other layout would make torch add them all one by one.
        if views:
            torch._foreach_add_(views, addends)
