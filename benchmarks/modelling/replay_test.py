"""The test that graphs must pass, with real numbers, before a replay counts as one launch."""

import numpy as np
import simulation
import torch

from contour_rl.cluster import roles
from contour_rl.cluster.config import TrainRun
from contour_rl.data.generate import scene_samples
from contour_rl.data.records import Chunk, Rollout
from contour_rl.policy.acceleration import accelerate
from contour_rl.policy.model import Policy, is_lora
from contour_rl.rollout.engines import TorchEngine
from contour_rl.rollout.worker import RolloutWorker
from modelling.cases import configure

TOLERANCE = 1e-3
"""It applies to log-probs in fp32."""


def why_replay_fails() -> str | None:
    """Sample with graphs and without: first to capture, then on new inputs, then with new LoRA weights."""
    device = simulation.install()
    eager, graphed = _worker(cuda_graphs=False), _worker(cuda_graphs=True)
    _roll_out(graphed, scene=0)
    for trial in ("on new inputs", "with new LoRA weights"):
        if trial == "with new LoRA weights":
            _change_lora(eager.policy)
            _change_lora(graphed.policy)
        expected = _roll_out(eager, scene=1)
        replays = device.graph_replays
        found = _roll_out(graphed, scene=1)
        if device.graph_replays == replays:
            return f"no graph was replayed {trial}"
        if not all(map(_agree, found, expected)):
            return f"replayed and eager decoding differ {trial}"
    return None


def _worker(cuda_graphs: bool) -> RolloutWorker:
    config = configure(TrainRun, "tiny", "tiny").model_copy(update={"precision": "fp32"})
    policy = roles.load(config, "tiny")
    policy.add_adapter()
    accelerate(policy, cuda_graphs=cuda_graphs, compile=False)
    return RolloutWorker(policy, TorchEngine(policy, config.rollout), config.rollout, config.seed)


def _roll_out(worker: RolloutWorker, scene: int) -> list[Rollout]:
    groups, _ = worker.roll_out(Chunk(1, 0, scene_samples("train", scene, seed=0)))
    return [rollout for group in groups for rollout in group.rollouts]


@torch.no_grad()
def _change_lora(policy: Policy) -> None:
    """The change is in place, as the optimiser's is, and the same for every policy."""
    generator = torch.Generator().manual_seed(0)
    for name, parameter in policy.tuned().items():
        if is_lora(name):
            parameter += 0.02 * torch.randn(parameter.shape, generator=generator).to(policy.device)


def _agree(found: Rollout, expected: Rollout) -> bool:
    return found.answer == expected.answer and np.allclose(found.log_probs, expected.log_probs, atol=TOLERANCE)
