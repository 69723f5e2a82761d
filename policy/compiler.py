"""torch.compile for small functions that every layer shares. Each is checked against its eager self before use."""

import logging
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from contour_rl.policy.comparison import one_line, require_close

MAX_COMPILATIONS = 12
"""For each function. Sizes are dynamic, so a new one takes another gradient mode or layer width, a size of 1, or on a
GPU rings whose length is not a multiple of 16. Calls that would need more run eagerly."""
T = TypeVar("T")
logger = logging.getLogger(__name__)


class Compiler:
    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        """`dtype` is the precision that the functions compute in."""
        self.device, self.dtype = device, dtype
        self.enabled = True
        self._compiled: dict[Callable[..., Any], Callable[..., Any]] = {}
        self._checked: set[tuple[Callable[..., Any], bool]] = set()
        _configure_torch()

    def call(self, function: Callable[..., T], *args: Any) -> T:
        """`function(*args)`, which must not change its arguments. After a failure, nothing more is compiled."""
        key = function, torch.is_grad_enabled()
        if not self.enabled:
            if key not in self._checked:
                return function(*args)
            # What has run compiled must do so again when activation checkpointing repeats it.
            with torch.compiler.set_stance("eager_on_recompile"):
                return self._compiled[function](*args)
        try:
            if function not in self._compiled:
                # Dropout draws what it draws in eager code, so that compiling does not change a run.
                self._compiled[function] = torch.compile(function, dynamic=True, options={"fallback_random": True})
            if key not in self._checked:
                self._check(function, args)
                self._checked.add(key)
            return self._compiled[function](*args)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            result = function(*args)  # An error that eager code raises too is the caller's.
            logger.warning("Going on without torch.compile, which failed on %s: %s", function.__name__, one_line(error))
            self.enabled = False
            return result

    def _check(self, function: Callable[..., Any], args: Sequence[Any]) -> None:
        expected_outputs, expected_gradients = self._outputs_and_gradients(function, args)
        outputs, gradients = self._outputs_and_gradients(self._compiled[function], args)
        require_close(outputs, expected_outputs, self.dtype)
        if expected_gradients:
            require_close(gradients, expected_gradients, self.dtype)

    def _outputs_and_gradients(
        self, function: Callable[..., Any], args: Sequence[Any]
    ) -> tuple[list[Tensor], Sequence[Tensor]]:
        """Of a call that leaves no trace: in the graph, in the random state, or with activation checkpointing."""
        args = tree_map_only(Tensor, lambda tensor: tensor.detach().requires_grad_(tensor.requires_grad), args)
        sources = [leaf for leaf in tree_leaves(args) if isinstance(leaf, Tensor)]
        sources += [weight for module in args if isinstance(module, nn.Module) for weight in module.parameters()]
        sources = [source for source in sources if source.requires_grad]
        with ExitStack() as stack:
            stack.enter_context(torch.random.fork_rng(devices=[self.device] if self.device.type == "cuda" else []))
            stack.enter_context(torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor))
            outputs = tree_leaves(function(*args))
            loss = torch.stack([output.float().square().sum() for output in outputs]).sum()
        if not loss.requires_grad:
            return outputs, []
        with torch.autocast(self.device.type, enabled=False):
            return outputs, torch.autograd.grad(loss, sources, allow_unused=True, materialize_grads=True)


def _configure_torch() -> None:
    from torch._dynamo import config as dynamo
    from torch._functorch import config as autograd
    from torch.fx.experimental import _config as shapes

    dynamo.recompile_limit = max(dynamo.recompile_limit, MAX_COMPILATIONS)
    shapes.use_duck_shape = False  # Two sizes that happen to be equal in the first call need not stay so.
    autograd.force_non_lazy_backward_lowering = True  # A backward pass that can't compile fails where it is caught.
    autograd.backward_pass_autocast = "off"
