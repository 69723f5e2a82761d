"""A rank that does its own rollouts goes on from their pass over the prompts."""

from dataclasses import replace

import pytest
import torch
from support import mixed_samples, rollout_worker, tiny

from contour_rl.cluster.colocated import ColocatedMember
from contour_rl.data.records import Chunk
from contour_rl.learner.config import GrpoConfig, LearnerConfig
from contour_rl.learner.grpo import Grpo
from contour_rl.learner.worker import Learner
from contour_rl.reward.config import ScoringConfig
from contour_rl.reward.worker import RewardWorker

SAMPLES = mixed_samples()


def always_a_signal(group):
    return torch.linspace(-1, 2, len(group.rewards)).numpy()


def objective(rule=always_a_signal):
    return Grpo(tiny(), GrpoConfig(), 0.7, 0.05, seed=0, rule=rule)


def config(budget):
    return LearnerConfig(tokens_per_micro_batch=budget, warmup_steps=0, vlim_rate=1e-3, max_grad_norm=1e9)


def colocated(budget=100_000, rule=always_a_signal):
    """The rank, and a list that grows by the number of image tokens whenever its projector embeds some."""
    grpo, embedded = objective(rule), []
    rank = ColocatedMember(grpo, config(budget), 10, rollout_worker(policy=grpo.policy))
    grpo.policy.vlim.projector.register_forward_hook(lambda _, inputs, __: embedded.append(len(inputs[0])))
    return rank, embedded


def rolled_out(worker, step, sizes):
    starts = [sum(sizes[:index]) for index in range(len(sizes))]
    chunks = [worker.roll_out(Chunk(step, a, SAMPLES[a : a + size])) for a, size in zip(starts, sizes, strict=True)]
    return [(groups, views, RewardWorker(ScoringConfig(), "vertex").score(groups)) for groups, views in chunks]


def assert_same_gradient(rank, learner):
    """Adam's first moment is a running mean of the gradients."""
    found, expected = (
        torch.cat([tensor.flatten() for name, tensor in one.engine.state().items() if name.startswith("exp_avg/")])
        for one in (rank, learner)
    )
    assert (found - expected).norm() < 1e-3 * expected.norm()


@pytest.mark.parametrize(
    ("sizes", "budget", "reused"),
    [([7], 100_000, True), ([4, 3], 100_000, True), ([3, 4], 100_000, True), ([7], 600, False), ([7], 100, False)],
)
def test_the_gradient_is_that_of_a_separate_learner_and_prompts_that_fit_are_read_once(one_rank, sizes, budget, reused):
    """The third case cuts a photo's expressions in two. In the fourth the prompts fit, but not with their answers."""
    rank, embedded = colocated(budget)
    batch = rolled_out(rank, 1, sizes)
    embedded.clear()
    rank.update(1, batch)
    assert bool(embedded) != reused
    learner = Learner(objective(), config(budget), 10)
    learner.update(1, rolled_out(rollout_worker(), 1, sizes))
    assert_same_gradient(rank, learner)


def test_a_prefix_from_older_weights_is_never_used(one_rank):
    (rank, embedded), learner, worker = colocated(), Learner(objective(), config(100_000), 10), rollout_worker()
    for one, source in ((rank, rank), (learner, worker)):
        first, second = rolled_out(source, 1, [7]), rolled_out(source, 2, [7])
        one.update(1, first)
        embedded.clear()
        means = one.update(2, second).means()
        assert means["tokens/clip_rate"] > 0
        assert bool(embedded) == (one is rank)
    assert_same_gradient(rank, learner)


def test_where_few_prompts_have_a_signal_only_those_are_read_again(one_rank):
    rank, embedded = colocated(rule=lambda group: group.rewards)
    ((groups, views, scores),) = rolled_out(rank, 1, [7])
    scores = [
        replace(score, rewards=0 * score.rewards + (index == 0), gains=0 * score.gains)
        for index, score in enumerate(scores)
    ]
    rank.update(1, [(groups, views, scores)])
    assert 0 < 3 * embedded[1] < embedded[0]
