import numpy as np
import plain
import pytest

from contour_rl.reward import dustbin_credits


@pytest.mark.parametrize(
    ("quality", "credits", "reward"),
    [
        ([[0.70, 0.68], [0.68, 0.70]], [0.6837, 0.6837], 0.6837),
        ([[0.9], [0.6]], [0.8573, 0.0284], 0.5905),
        ([[0.9, 0]], [0.8986], 0.5991),
        ([[0.3]], [0.1867], 0.1867),
        ([[1.0]], [0.9994], 0.9994),
    ],
)
def test_worked_examples(quality, credits, reward):
    (result,) = dustbin_credits([quality])
    assert result.credits == pytest.approx(credits, abs=1e-4)
    assert result.reward == pytest.approx(reward, abs=1e-4)


def problems(seed, count):
    """Dense ones, sparse ones, and the near-permutations on which Sinkhorn is slowest."""
    rng = np.random.default_rng(seed)
    for index in range(count):
        shape = rng.integers(1, 17, 2)
        dense = rng.random(shape)
        matched = rng.permutation(np.eye(*shape) * rng.uniform(0.85, 1, shape))
        yield (dense, dense * (rng.random(shape) < 0.15), matched)[index % 3]


def test_credits_match_a_converged_float64_solution_up_to_16_by_16():
    qualities = [*problems(0, 30), np.eye(16), np.ones((16, 16)), np.zeros((16, 16)), np.ones((16, 1)), np.eye(1, 16)]
    for quality, result in zip(qualities, dustbin_credits(qualities), strict=True):
        reward, credits, plan = plain.transport(quality)
        np.testing.assert_allclose(result.credits, credits, atol=1e-6)
        np.testing.assert_allclose(result.plan, plan, atol=1e-6)
        assert result.reward == pytest.approx(reward, abs=1e-6)


@pytest.mark.parametrize(("epsilon", "dustbin"), [(0.005, 0.25), (0.01, 0), (0.05, 0.25), (0.1, 1), (5, 0.5)])
def test_no_prediction_or_target_is_used_more_than_once(epsilon, dustbin):
    for result in dustbin_credits(list(problems(1, 150)), epsilon, dustbin):
        assert max(result.plan.sum(axis=0).max(), result.plan.sum(axis=1).max()) <= 1 + 1e-6
        assert 0 <= result.reward <= 1 + 1e-6


def test_a_result_depends_neither_on_its_batch_nor_on_the_order_of_instances():
    qualities = list(problems(2, 12))
    for quality, together in zip(qualities, dustbin_credits(qualities), strict=True):
        (alone,) = dustbin_credits([quality[::-1, ::-1]])
        np.testing.assert_allclose(alone.credits[::-1], together.credits, atol=1e-7)


def test_empty_sides():
    results = dustbin_credits([np.zeros((0, 2)), np.zeros((0, 0)), np.zeros((3, 0))])
    assert [result.reward for result in results] == [0, 1, 0.25]
    assert [result.credits.tolist() for result in results] == [[], [], [0, 0, 0]]
    assert dustbin_credits([]) == []


@pytest.mark.parametrize("quality", [[0.5], [[np.nan]], [[0, 100.0]]])
def test_bad_qualities_are_refused(quality):
    with pytest.raises(ValueError, match="qualities"):
        dustbin_credits([quality])
