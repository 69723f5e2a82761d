"""The packed DECT-GRPO loss against the plain one."""

from dataclasses import replace

import numpy as np
import plain
import pytest
import torch
from support import loss_of, mixed_samples, rollout_worker, scored, shaken, tiny, with_weights

from contour_rl.data.tally import Tally
from contour_rl.learner.config import GrpoConfig
from contour_rl.learner.grpo import Grpo


def gradients(policy, loss):
    named = policy.tuned()
    found = torch.autograd.grad(loss, list(named.values()), allow_unused=True, materialize_grads=True)
    return dict(zip(named, found, strict=True))


def assert_same_gradients(first, second):
    for part in (
        "lora_A",
        "lora_B",
        "projector",
        "contour.pixels",
        "contour.sampler",
        "contour.router",
        "contour.decoder",
    ):
        a, b = (torch.cat([g.flatten() for name, g in side.items() if part in name]) for side in (first, second))
        assert b.norm() > 0, part
        assert (a - b).norm() <= 2e-3 * b.norm(), part


def objective(policy, temperature=0.7, **settings):
    return Grpo(policy, GrpoConfig(**settings), temperature, action_noise=0.05, seed=0)


def with_engine_error(group, rng):
    def blurred(rollout):
        error = rng.normal(0, 0.6, len(rollout.log_probs)) * (not rollout.injected)
        return replace(rollout, engine_log_probs=rollout.log_probs + error)

    return replace(group, rollouts=list(map(blurred, group.rollouts)))


@pytest.mark.parametrize(
    ("estimator", "reference"), [("vertex", "initial"), ("paired", "no_lora"), ("shared", "initial")]
)
def test_loss_and_gradients_match_one_rollout_at_a_time(estimator, reference):
    """The rollouts are stale and the engine is off, so the clip, the KL and the importance weight all act."""
    ((groups, views, scores),) = scored(rollout_worker(rollouts_per_group=4), mixed_samples(), estimator)
    groups = [with_engine_error(group, np.random.default_rng(0)) for group in groups]
    policy, anchor = tiny(), tiny()
    grpo = objective(policy, estimator=estimator, reference=reference)
    with_weights(policy, shaken(shaken(policy.tuned(), "vlim", 0.012), "contour", 0.0007))
    if reference == "no_lora":
        with_weights(anchor, {name: weight * ("lora_B" not in name) for name, weight in policy.tuned().items()})

    tally = Tally()
    packed = loss_of(grpo, grpo.prepare(1, [(groups, views, scores)], tally), tally)
    expected = plain.loss(policy, anchor, groups, estimator)

    means = tally.means()
    assert min(means["tokens/clip_rate"], means["actions/clip_rate"], means["tokens/kl"]) > 0
    assert packed.item() == pytest.approx(expected.item(), abs=2e-5)
    assert_same_gradients(gradients(policy, packed), gradients(policy, expected))


def test_gradients_are_the_same_alone_and_packed():
    policy = tiny()
    grpo = objective(policy)
    items = grpo.prepare(1, scored(rollout_worker(), mixed_samples()), Tally())
    alone = sum(loss_of(grpo, [item], Tally()) for item in items)
    assert_same_gradients(gradients(policy, loss_of(grpo, items, Tally())), gradients(policy, alone))


def test_the_contour_branch_sends_no_gradient_into_the_language_model():
    policy = tiny()
    grpo = objective(policy)
    ((groups, views, scores),) = scored(rollout_worker(), mixed_samples())
    flat = [replace(score, rewards=0 * score.rewards) for score in scores]
    found = gradients(policy, loss_of(grpo, grpo.prepare(1, [(groups, views, flat)], Tally()), Tally()))
    assert {name.split(".")[0] for name, gradient in found.items() if gradient.any()} == {"contour"}


def test_in_bf16_the_base_is_halved_what_trains_is_not_and_the_ratios_stay_near_one():
    policy = tiny(torch.bfloat16)
    assert {parameter.dtype for parameter in policy.tuned().values()} == {torch.float32}
    assert policy.vlim.tower.model.dtype == policy.vlim.language.get_input_embeddings().weight.dtype == torch.bfloat16
    grpo, tally = objective(policy), Tally()
    batch = scored(rollout_worker(policy=tiny(torch.bfloat16)), mixed_samples())
    found = gradients(policy, loss_of(grpo, grpo.prepare(1, batch, tally), tally))
    assert all(gradient.isfinite().all() for gradient in found.values())
    assert tally.means()["tokens/ratio"] == pytest.approx(1, abs=0.02)
    assert tally.means()["actions/ratio"] == pytest.approx(1, abs=0.02)
    assert max(tally.means()[f"{name}/clip_rate"] for name in ("tokens", "actions")) < 0.05  # A mean of 1 hides spread.
