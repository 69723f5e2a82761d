from dataclasses import replace

import numpy as np
import pytest
from support import sample_of

from contour_rl.data import answers, masks
from contour_rl.data.records import Contours, Group, Rollout, Score
from contour_rl.learner.advantages import advantages
from contour_rl.learner.rules import standardise, tilted
from contour_rl.reward.config import ScoringConfig
from contour_rl.reward.worker import RewardWorker

SIDE, VERTICES = 600, 64
ANGLES = np.linspace(0, 2 * np.pi, VERTICES, endpoint=False)
CIRCLE = np.stack([np.cos(ANGLES), np.sin(ANGLES)], axis=1)


def group_of(sample, calm, sampled=None):
    """One rollout, of one box, for each ring."""
    rollout = Rollout(answers.from_boxes(np.array([[0.1, 0.1, 0.9, 0.9]])), np.zeros(5), np.zeros(5))
    rings = np.array(calm), np.array(calm if sampled is None else sampled)
    contours = replace(Contours.empty(2, VERTICES, 4, 2), vertex_counts=np.full(len(calm), len(calm[0])))
    return Group(sample, 0, [rollout] * len(calm), replace(contours, calm=rings[0], sampled=rings[1]))


def disc():
    return sample_of([masks.decode(masks.from_ring(0.5 + 0.3 * CIRCLE, SIDE, SIDE))])


def score(group, estimator):
    return RewardWorker(ScoringConfig(), estimator).score([group])[0]


@pytest.mark.parametrize("estimator", ["shared", "paired", "vertex"])
@pytest.mark.parametrize("residue", [0, 1e-12, 1e-7])
def test_constant_and_near_constant_groups_have_no_advantage(estimator, residue):
    rng = np.random.default_rng(0)
    gains = rng.normal(0.1, residue, (8, VERTICES if estimator == "vertex" else 1))
    flat = Score(rng.normal(0.7, residue, 8), rng.normal(0.7, residue, 8), np.ones(8, bool), gains, *[None] * 4)
    result = advantages(group_of(disc(), [CIRCLE] * 8), flat, estimator)
    assert not np.concatenate(result.tokens).any()
    assert not result.actions.any()


def test_advantages_are_bounded_and_the_tilt_never_flips_a_sign():
    rng = np.random.default_rng(1)
    for _ in range(300):
        overall = standardise(0.5 + rng.normal(0, 10.0 ** rng.uniform(-9, 0), 8), 0.02)
        assert np.abs(overall).max() <= np.sqrt(7) + 1e-9
        credits, weights = rng.random(5) * 10.0 ** rng.uniform(-9, 0), rng.integers(1, 9, 5)
        shares = tilted(overall[0], credits, weights)
        assert (np.abs(shares - overall[0]) <= 0.5 * abs(overall[0]) + 1e-12).all()
        assert np.average(shares, weights=weights) == pytest.approx(overall[0], abs=1e-9)


@pytest.mark.parametrize("winding", [1, -1])
def test_vertex_gains_add_up_to_the_gain_in_credit(winding):
    calm = [((0.6, 0.5) + 0.25 * CIRCLE)[::winding]] * 3
    sampled = [calm[0] + shift for shift in ((-0.01, 0), (0.01, 0), 0.01 * CIRCLE[::winding])]
    group = group_of(disc(), calm, sampled)
    whole, parts = score(group, "paired").gains[:, 0], score(group, "vertex").gains.sum(axis=1)
    assert whole[0] > 0.01 > -0.01 > whole[1]
    np.testing.assert_allclose(parts, whole, atol=0.002)


def test_a_lobe_that_winds_backwards_is_credited_for_growing_onto_the_target():
    eight = 0.5 + np.stack([0.2 * CIRCLE[:, 0], 0.1 * np.sin(2 * ANGLES + 0.01)], axis=1)
    sampled = [eight + 0.1 * (eight - 0.5) * (0, 1) * (side * CIRCLE[:, :1] > 0) for side in (1, -1)]
    group = group_of(disc(), [eight] * 2, sampled)
    whole, parts = score(group, "paired").gains[:, 0], score(group, "vertex").gains.sum(axis=1)
    assert whole.min() > 0
    np.testing.assert_allclose(parts, whole, rtol=0.05)


def test_a_vertex_is_credited_for_what_its_edges_sweep_and_not_only_for_where_it_stands():
    """The square's corners are off the disc, and its sides are well inside."""
    square = 0.5 + 0.22 * np.array([(1, 1), (-1, 1), (-1, -1), (1, -1)])
    group = group_of(disc(), [square], [0.5 + 1.03 * (square - 0.5)])
    assert score(group, "paired").gains.item() > 0
    assert (score(group, "vertex").gains > 0).all()


def test_a_perfect_contour_scores_one_on_a_large_photo_that_is_not_square():
    dense = np.zeros((1300, 3100), bool)
    dense[260:1040, 310:930] = True
    ring = np.array([(0.1, 0.2), (0.3, 0.2), (0.3, 0.8), (0.1, 0.8)])
    assert score(group_of(sample_of([dense]), [ring]), "vertex").rewards[0] == pytest.approx(0.9994, abs=1e-4)
