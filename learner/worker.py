"""A learner rank. Every stage uses it, each with its own objective."""

import logging
import math
from collections.abc import Iterator, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any, Protocol

import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch import Tensor, nn

from contour_rl.data.answers import Answer
from contour_rl.data.errors import UserError
from contour_rl.data.folders import staged
from contour_rl.data.sample import Photo, Sample, photo_runs
from contour_rl.data.stopwatch import lap
from contour_rl.data.tally import Tally
from contour_rl.learner.batching import micro_batches
from contour_rl.learner.config import LearnerConfig
from contour_rl.learner.engine import Engine
from contour_rl.learner.memory import default_budget
from contour_rl.policy.checkpoint import save_policy
from contour_rl.policy.model import Policy
from contour_rl.policy.sync import FlatWeights, WeightShards
from contour_rl.policy.tensors import save_tensors

STATE = "state.safetensors"
ONE_DOES_NOT_FIT = (
    "the GPU ran out of memory on a single expression, of {tokens} tokens: set learner.activation_checkpointing=true, "
    "or use a GPU with more free memory"
)
logger = logging.getLogger(__name__)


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
        self.policy.execution.activation_checkpointing = config.activation_checkpointing
        self.engine = Engine(self.policy, objective.branches(), config)
        self.budget = config.tokens_per_micro_batch or default_budget(self.policy)
        """The most tokens in a micro-batch."""
        self.last_tokens = 0
        """Those of the micro-batch that was begun last."""
        self._weight_shards = cache(partial(WeightShards, self.policy))

    def update(self, step: int, batch: Any) -> Tally:
        tally = Tally()
        items = self.objective.prepare(step, batch, tally)
        lap("preparing")
        tally = Tally([tally, self._accumulate_gradients(items)])
        rates = self.config.rates(step, self.steps) | dict.fromkeys(self.objective.frozen(step), 0.0)
        norms = self.engine.step(rates)
        lap("optimiser")
        tally.add("learner/skipped", norms is None)
        for branch, norm in (norms or {}).items():
            tally.add(f"grad_norm/{branch}", norm)
            tally.add(f"rate/{branch}", rates[branch])
        self.objective.reach(step)
        return tally

    def losses(self, items: Sequence[Any], tally: Tally) -> Iterator[Tensor]:
        """The terms of each micro-batch in turn."""
        rows = [[items[index] for index in run] for run in photo_runs(item.sample for item in items)]
        for chosen in micro_batches(list(map(self._row_tokens, rows)), self.budget):
            batch = [items[index] for index in chosen]
            self.last_tokens = self.prompt_tokens([item.sample for item in batch])
            self.last_tokens += sum(len(answer) for item in batch for answer in item.answers)
            self._divisible = len(batch) > 1
            yield from self.objective.losses(batch, tally)

    def halve_budget(self) -> None:
        """After running out of memory. It lasts for the rest of the run."""
        self.budget = max(1, min(self.budget, self.last_tokens) // 2)
        logger.warning("The GPU ran out of memory. Going on with micro-batches of %d tokens.", self.budget)
        self.free_memory()

    def free_memory(self) -> None:
        self.policy.free_memory()

    def prompt_tokens(self, samples: Sequence[Sample]) -> int:
        """Each photo and each expression about it count once."""
        photos = {sample.photo.id: sample.photo for sample in samples}
        expressions = {(sample.photo.id, sample.expression) for sample in samples}
        branch = self.policy.vlim.prompter.branch
        return sum(map(self._photo_tokens, photos.values())) + sum(len(branch(text).ids) for _, text in expressions)

    def weights(self, shard: int = 0, shards: int = 1) -> FlatWeights:
        return self._weight_shards(shards).flatten(shard)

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

    def _accumulate_gradients(self, items: Sequence[Item]) -> Tally:
        """No other rank takes part in this, so a rank that runs out of memory can start it again by itself."""
        freed = False
        while True:
            tally, self._divisible = Tally(), True
            try:
                self._backward_all(items, tally)
                return tally
            except torch.OutOfMemoryError:
                if freed and not self._divisible:
                    raise UserError(ONE_DOES_NOT_FIT.format(tokens=self.last_tokens)) from None
            self.engine.zero_grad()
            self.halve_budget()  # Only here has the exception let go of the activations.
            freed = True

    def _backward_all(self, items: Sequence[Item], tally: Tally) -> None:
        for loss in self.losses(items, tally):
            self.engine.backward(loss)

    def _photo_tokens(self, photo: Photo) -> int:
        vlim = self.policy.vlim
        return len(vlim.prompter.photo(math.prod(vlim.patcher.grid(photo.width, photo.height))))

    def _row_tokens(self, row: Sequence[Item]) -> tuple[int, list[int]]:
        """Those of a photo, and of each of its items if they shared nothing else."""
        branch = self.policy.vlim.prompter.branch
        items = [len(branch(item.sample.expression).ids) + sum(map(len, item.answers)) for item in row]
        return self._photo_tokens(row[0].sample.photo), items
