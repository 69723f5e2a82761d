"""The interface of a sampling engine, and the built-in one."""

from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

import numpy as np

from contour_rl.data.answers import MAX_LENGTH
from contour_rl.policy import decoder
from contour_rl.policy.decoder import Generation
from contour_rl.policy.model import Policy
from contour_rl.policy.packing import Query
from contour_rl.rollout.config import RolloutConfig


class Engine(Protocol):
    def sample(self, queries: Sequence[Query], seeds: Sequence[int]) -> Generation:
        """A group of answers for each query, drawn under the grammar at the set temperature."""

    def refresh(self) -> None:
        """Take up the policy's current weights."""


class TorchEngine:
    """Samples from the worker's own policy, so there is no second copy of the weights.

    If gradients are enabled, the pass over the prompts records them. Decoding never does.
    """

    def __init__(self, policy: Policy, config: RolloutConfig) -> None:
        self.policy, self.config = policy, config

    def sample(self, queries: Sequence[Query], seeds: Sequence[int]) -> Generation:
        shape = (self.config.rollouts_per_group, MAX_LENGTH)
        uniforms = np.stack([np.random.default_rng(seed).random(shape) for seed in seeds])
        vlim = self.policy.vlim
        return decoder.sample(vlim, vlim.prefill(queries), uniforms, self.config.temperature)

    def refresh(self) -> None:
        pass


def start_engine(name: str, policy: Policy, config: RolloutConfig, scratch: Path) -> Engine:
    """`scratch` is a folder for the engine's files."""
    if name == "torch":
        return TorchEngine(policy, config)
    from contour_rl.rollout.vllm_engine import VllmEngine

    return VllmEngine(policy, config, scratch)
