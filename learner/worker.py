"""A learner rank. Every stage uses it, each with its own objective."""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Protocol

import torch.distributed as dist
from safetensors.torch import load_file
from torch import Tensor, nn

from contour_rl.data.answers import Answer
from contour_rl.data.folders import staged
from contour_rl.data.sample import Sample, photo_runs
from contour_rl.data.stopwatch import lap
from contour_rl.data.tally import Tally
from contour_rl.learner.batching import default_budget, micro_batches
from contour_rl.learner.config import LearnerConfig
from contour_rl.learner.engine import Engine
from contour_rl.policy.checkpoint import save_policy
from contour_rl.policy.model import Policy, Weights
from contour_rl.policy.tensors import save_tensors

STATE = "state.safetensors"


class Item(Protocol):
    """One expression's share of a step."""

    @property
    def sample(self) -> Sample: ...

    @property
    def answers(self) -> Sequence[Answer]: ...


class Objective(Protocol):
    policy: Policy

    def branches(self) -> dict[str, list[nn.Parameter]]:
        """What trains."""

    def frozen(self, step: int) -> set[str]:
        """The branches that this step leaves alone."""

    def reach(self, step: int) -> None:
        """Be told that the weights are now those after `step`."""

    def prepare(self, step: int, batch: Any, tally: Tally) -> Sequence[Item]:
        """The items worth a pass. `batch` is this rank's share of the step, and every rank must call this."""

    def losses(self, items: Sequence[Any], tally: Tally) -> Iterator[Tensor]:
        """Terms that add up to these items' part of the step's loss. Each is freed before the next is computed."""


class Learner:
    def __init__(self, objective: Objective, config: LearnerConfig, steps: int) -> None:
        self.objective, self.config, self.steps = objective, config, steps
        self.policy = objective.policy
        self.engine = Engine(self.policy, objective.branches(), config)
        self._budget = config.tokens_per_micro_batch or default_budget(self.policy.device)

    def update(self, step: int, batch: Any) -> Tally:
        tally = Tally()
        items = self.objective.prepare(step, batch, tally)
        rows = [[items[index] for index in run] for run in photo_runs(item.sample for item in items)]
        lap("preparing")
        with self.engine.accumulate() as backward:
            lap("optimiser")
            for chosen in micro_batches(list(map(self._tokens, rows)), self._budget):
                for loss in self.objective.losses([items[index] for index in chosen], tally):
                    backward(loss)
        rates = self.config.rates(step, self.steps) | dict.fromkeys(self.objective.frozen(step), 0.0)
        norms = self.engine.step(rates)
        lap("optimiser")
        tally.add("learner/skipped", norms is None)
        for branch, norm in (norms or {}).items():
            tally.add(f"grad_norm/{branch}", norm)
            tally.add(f"rate/{branch}", rates[branch])
        self.objective.reach(step)
        return tally

    def weights(self) -> Weights:
        return {name: parameter.detach().to("cpu", copy=True) for name, parameter in self.policy.tuned().items()}

    def export(self, folder: Path) -> None:
        save_policy(self.policy, folder)

    def save(self, folder: Path) -> None:
        state = self.engine.state()
        if dist.get_rank() == 0:
            with staged(folder) as draft:
                save_tensors({name: tensor.to("cpu", copy=True) for name, tensor in state.items()}, draft / STATE)

    def restore(self, folder: Path, step: int) -> None:
        self.engine.restore(load_file(folder / STATE))
        self.objective.reach(step)

    def _tokens(self, row: Sequence[Item]) -> tuple[int, list[int]]:
        """Those of a photo, and of each of its items if they shared nothing else."""
        vlim, photo = self.policy.vlim, row[0].sample.photo
        root = vlim.prompter.photo(math.prod(vlim.patcher.grid(photo.width, photo.height)))
        branches = (vlim.prompter.branch(item.sample.expression).ids for item in row)
        return len(root), [len(ids) + sum(map(len, item.answers)) for ids, item in zip(branches, row, strict=True)]
