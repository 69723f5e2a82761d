"""Reward terms, built in and users', from the spec to the advantages."""

import textwrap
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np
import ot
import pytest
from support import mixed_samples, rollout_worker, sample_of

from contour_rl.data import masks
from contour_rl.data.errors import UserError
from contour_rl.data.records import Chunk, Failure, Score
from contour_rl.learner import rules
from contour_rl.learner.advantages import advantages, reward_range
from contour_rl.monitor.rollouts import made_of
from contour_rl.reward import dustbin_credits
from contour_rl.reward.code import Code
from contour_rl.reward.config import ScoringConfig
from contour_rl.reward.spec import BUILT_IN, Reward
from contour_rl.reward.worker import RewardWorker

EXAMPLES = Path(__file__).parent.parent / "examples/rewards"


@pytest.fixture(scope="module")
def groups():
    return rollout_worker().roll_out(Chunk(1, 0, mixed_samples()))[0]


def score(groups, spec, estimator="vertex", **settings):
    with closing(RewardWorker(ScoringConfig(**settings), estimator)) as worker:
        return worker.score(groups, Reward.parse(spec).captured())


def taught(groups, scores, estimator="vertex", **options):
    found = [advantages(g, s, estimator, reward_range(scores), **options) for g, s in zip(groups, scores, strict=True)]
    return np.concatenate([tokens for own in found for tokens in own.tokens]), np.concatenate(
        [a.actions for a in found]
    )


@pytest.fixture
def write(tmp_path):
    def write(body, name="reward.py"):
        (tmp_path / name).write_text("import numpy as np\n" + textwrap.dedent(body))
        return f"{tmp_path / name}:f"

    return write


def test_specs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.py").touch()
    for spec, expected in {
        "dect": "dect",
        "dect_no_dustbin+count": "dect_no_dustbin + count",
        " 2*dect - 1e-2 * box_iou ": "2.0 * dect + -0.01 * box_iou",
        "dect+.5*refcoco+/my-é 1.py:f+pack.age:G": f"dect + 0.5 * {tmp_path}/refcoco+/my-é 1.py:f + pack.age:G",
        "count-things.py:f": f"{tmp_path}/count-things.py:f",
        "mine:f": f"{tmp_path}/mine.py:f",
    }.items():
        assert str(Reward.parse(spec)) == expected == str(Reward.parse(expected))
    for spec in ("", "dcet", "reward.py", "dect +", "dect count", "0 * dect", "1e999 * dect", "dect * 2"):
        with pytest.raises(ValueError, match=r"is not a term|weights must be"):
            Reward.parse(spec)
    (tmp_path / "mine.py").write_text("def f(:")
    for spec, message in (("mine.py:f", "line 1"), ("gone.py:f", "No such file"), ("no_such_module:f", "no such")):
        with pytest.raises(UserError, match=message):
            Reward.parse(spec).captured()


def test_the_built_in_terms_on_a_case_worked_by_hand():
    """Two targets of 400 pixels. One rollout gives the first and its upper half, and the other refuses."""
    first, second = np.zeros((2, 100, 100), bool)
    first[10:30, 10:30] = second[50:70, 50:70] = True
    boxes = np.array([[0.1, 0.1, 0.3, 0.3], [0.1, 0.1, 0.3, 0.2]])
    rings = [box[[0, 1, 2, 1, 2, 3, 0, 3]].reshape(4, 2) for box in boxes]
    group = made_of(sample_of([first, second]), [boxes, boxes[:0]], rings, rings, [False] * 2)
    quality = np.array([[1, 0], [0.5, 0]])
    balanced = (quality * ot.sinkhorn(np.ones(2), np.ones(2), -quality, 0.05, numItermax=10**5)).sum() / 2
    dect = dustbin_credits([quality])[0].reward
    names = [name for name in BUILT_IN if name != "vscv"]
    (found,) = score([group], "+".join(names))
    expected = {"dect": dect, "hungarian": 0.5, "dect_no_dustbin": balanced, "union_iou": 0.5, "box_iou": dect}
    assert dict(zip(names, found.terms[0], strict=True)) == pytest.approx(expected | {"boundary_iou": 0.5, "count": 0})
    assert found.terms[1].tolist() == [0] * 6 + [-1]
    (weighted,) = score([group], "2 * hungarian - 3 * count")
    assert (weighted.rewards.tolist(), weighted.credits.tolist(), weighted.known_range) == ([1, 3], [2, 0], 5)


@pytest.mark.parametrize("seed", range(6))
def test_transport_without_the_dustbin_is_pots_balanced_one(seed):
    rng = np.random.default_rng(seed)
    qualities = [rng.random(rng.integers(1, 7, 2)) for _ in range(4)]
    for quality, found in zip(qualities, dustbin_credits(qualities, 0.1, None), strict=True):
        m, n = quality.shape
        plan = ot.sinkhorn(np.ones(m), np.full(n, m / n), -quality, 0.1, numItermax=10**5, stopThr=1e-11)
        np.testing.assert_allclose(found.plan, plan, atol=1e-6)


def test_a_reward_sees_the_whole_rollout(groups, write):
    spec = write("""
    def f(r):
        m, n = len(r.boxes), len(r.targets)
        assert r.photo.size == r.size == r.masks.shape[:0:-1] == r.targets.shape[:0:-1]
        assert len(r.masks) == len(r.contours) == len(r.rles) == m and r.target_boxes.shape == (n, 4)
        dense = [[(a & b).sum() / (a | b).sum() for b in r.targets] for a in r.masks]
        assert np.allclose(np.reshape(dense, (m, n)), r.ious)
        assert all(np.abs(c.mean(0) - b.reshape(2, 2).mean(0)).max() < 25 for c, b in zip(r.contours, r.boxes))
        r.masks[:] = r.boxes[:] = 0
        return len(r.expression) + r.extra["bonus"]
    """)
    groups = [replace(group, sample=replace(group.sample, extra={"bonus": 0.5})) for group in groups]
    for group, found, plain in zip(groups, score(groups, f"{spec} + dect"), score(groups, "dect"), strict=True):
        np.testing.assert_allclose(found.rewards, len(group.sample.expression) + 0.5 + plain.rewards)


def test_a_users_own_pairwise_quality_goes_through_the_transport(groups, write):
    ours, theirs = score(groups, "dect", "paired"), score(groups, write("f = lambda r: r.ious.tolist()"), "paired")
    for first, second in zip(ours, theirs, strict=True):
        for field in ("rewards", "credits", "gains", "plan"):
            np.testing.assert_array_equal(getattr(first, field), getattr(second, field))


@pytest.mark.parametrize("estimator", ["shared", "paired", "vertex"])
def test_a_term_reaches_boxes_and_contours_alike_whatever_its_scale_or_offset(groups, write, estimator):
    plain = write("f = lambda r: float(r.masks.mean(axis=(1, 2)).sum())", "plain.py")
    expected = taught(groups, score(groups, plain, estimator), estimator)
    assert all(np.abs(own).max() > 1 for own in expected)
    small = write("f = lambda r: 1e-6 * float(r.masks.mean(axis=(1, 2)).sum())", "small.py")
    shifted = write("f = lambda r: 100 + float(r.masks.mean(axis=(1, 2)).sum())", "shifted.py")
    for spec in (f"0.01 * {plain}", f"500 * {plain}", small, shifted):
        for found, wanted in zip(taught(groups, score(groups, spec, estimator), estimator), expected, strict=True):
            np.testing.assert_allclose(found, wanted, atol=1e-6)
    for found, wanted in zip(
        *(taught(groups, score(groups, s, estimator), estimator) for s in ("0.01 * dect", "dect")), strict=True
    ):
        np.testing.assert_allclose(found, wanted, atol=1e-6)


def test_a_users_reward_that_only_rounding_moves_gives_no_signal(groups, write):
    spec = write("f = lambda r: 0.7 + 1e-9 * float(r.masks.mean(axis=(1, 2)).sum())")
    assert not any(own.any() for own in taught(groups, score(groups, spec)))


def test_terms_add_in_the_same_units_and_a_credit_reaches_its_own_instance(groups, write):
    areas = "areas = lambda r: r.masks.mean(axis=(1, 2))\nmean = lambda r: areas(r).sum() / max(1, len(r.boxes))\n"
    whole, split = write(f"{areas}f = mean", "whole.py"), write(f"{areas}f = lambda r: (mean(r), areas(r))", "split.py")
    group = next(group for group in groups if group.spans[0].stop >= 2)
    (alone,), (credited,), (dect,), (both,) = (score([group], s) for s in (whole, split, "dect", f"dect + 3 * {split}"))
    size = group.sample.photo.height, group.sample.photo.width
    calm, sampled = (
        np.array(
            [
                masks.area(masks.from_ring(ring[:n], *size))
                for ring, n in zip(rings, group.contours.vertex_counts, strict=True)
            ]
        )
        / np.prod(size)
        for rings in (group.contours.calm, group.contours.sampled)
    )
    np.testing.assert_allclose(credited.gains[:, 0], sampled - calm, atol=1e-12)
    np.testing.assert_allclose(both.gains, dect.gains + 3 * credited.gains, atol=1e-12)
    span, tokens = group.spans[0], advantages(group, credited, "vertex", 1e-3).tokens[0]
    np.testing.assert_allclose(alone.gains[span, 0], (sampled - calm)[span].sum(), atol=1e-12)
    assert (tokens[0] > tokens[5]) == (calm[0] > calm[1])
    assert tokens[0] != tokens[5]


@pytest.mark.parametrize("spec", ["largest.py:largest", "shape.py:roundness", "edges.py:OnEdges"])
def test_each_example_teaches_both_branches(groups, spec):
    scores = score(groups, f"{EXAMPLES}/{spec}")
    assert all(0 <= reward <= 1 for own in scores for reward in own.rewards)
    assert all(own.any() for own in taught(groups, scores))


@pytest.mark.parametrize(
    ("fault", "shown"),
    [
        ("1 / 0", "line 6, in f\n    return 1 / 0"),
        ("float('nan')", "returned nan"),
        ("None", "returned None"),
        ("'0.5'", "returned '0.5'"),
        ("1.0, [np.inf] * len(r.boxes)", "finite numbers"),
        ("1.0, [0.0] * 17", "credits, one an instance"),
        ("r.ious + 2", "between 0 and 1"),
        ("__import__('time').sleep(60)", "took over 1 s"),
        ("__import__('os').abort()", "process ended on the sample"),
        ("__import__('sys').exit(0)", "exit status 0"),
    ],
)
def test_a_failure_costs_its_own_group_alone(groups, write, fault, shown):
    spec = write(f"""
    def f(r):
        if r.id != {groups[2].sample.id!r}:
            return len(r.boxes)
        return {fault}
    """)
    scores = score(groups, f"dect + {spec}", timeout_seconds=1)
    assert [type(one) for one in scores] == [Score] * 2 + [Failure] + [Score] * 4
    assert shown in scores[2].text
    for found, expected in zip(scores[3:], score(groups[3:], "dect"), strict=True):
        np.testing.assert_allclose(found.terms[:, 0], expected.rewards, atol=1e-7)


def test_a_class_is_set_up_once_from_the_source_that_was_captured(groups, write, tmp_path):
    spec = write(f"""
    from dataclasses import dataclass
    import helper

    @dataclass
    class f:
        def __post_init__(self):
            print("up", file=open({str(tmp_path / "notes")!r}, "a"), flush=True)

        def __call__(self, r):
            return helper.VALUE
    """)
    write("VALUE = 3", "helper.py")
    reward = Reward.parse(spec).captured()
    (tmp_path / "reward.py").unlink()
    with closing(RewardWorker(ScoringConfig(), "vertex")) as worker:
        assert {one.rewards[0] for _ in range(2) for one in worker.score(groups, reward)} == {3}
        (failure,) = worker.trial(groups, Reward.parse(write("def g(r): pass")).captured())
    assert (tmp_path / "notes").read_text() == "up\n"
    assert (failure.in_set_up, "no function or class f; it has g" in failure.text) == (True, True)


def test_a_users_advantage_rule_has_the_interface_of_the_built_in_ones(groups, write):
    scores = score(groups, "dect")
    default, untilted = taught(groups, scores), taught(groups, scores, rule=rules.grpo)
    assert not np.allclose(default[0], untilted[0])
    np.testing.assert_array_equal(default[1], untilted[1])
    rule = (
        Code.named(write("f = lambda group: (group.rewards - group.rewards.mean(), group.credits)")).captured().load()
    )
    tokens = advantages(groups[0], scores[0], "vertex", rule=rule).tokens[0]
    assert (tokens[0], tokens[-1]) == (scores[0].credits[0], scores[0].rewards[0] - scores[0].rewards.mean())
    with pytest.raises(UserError, match=r"grpo\.advantage must give finite numbers of the shape \(8,\)"):
        taught(groups, scores, rule=lambda group: group.rewards[:2])
