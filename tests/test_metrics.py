import numpy as np
import pytest
from scipy.ndimage import binary_erosion
from support import sample_of

from contour_rl.data import masks
from contour_rl.data.records import Prediction
from contour_rl.evaluation.metrics import judge, summarise


def block(top, left, bottom, right, size=(100, 160)):
    dense = np.zeros(size, bool)
    dense[top:bottom, left:right] = True
    return dense


def outcome(truths, predicted, size=(100, 160)):
    found = sample_of(predicted, size)
    return judge(sample_of(truths, size), Prediction(found.boxes, found.masks, []))


def test_a_perfect_prediction_scores_100_on_a_large_photo_that_is_not_square():
    size = (1300, 3100)
    sample = sample_of([block(260, 310, 1040, 930, size)])
    ring = np.array([(0.1, 0.2), (0.3, 0.2), (0.3, 0.8), (0.1, 0.8)])
    metrics = summarise([judge(sample, Prediction(ring[::2].reshape(1, 4), [masks.from_ring(ring, *size)], []))])
    assert {metrics.pop(name) for name in ("samples", "n_acc", "refusal_floor")} == {1, None, 0}
    assert set(metrics.values()) == {100}


def test_half_of_a_two_part_object_scores_a_half():
    left, right = block(10, 10, 30, 30), block(10, 60, 30, 80)
    assert outcome([left | right], [left]).iou == 0.5
    assert masks.iou([masks.encode(left)], [masks.encode(left | right)]).item() == 0.5


def test_a_split_worked_by_hand():
    a, b = block(0, 0, 20, 20), block(50, 50, 70, 70)
    metrics = summarise(
        [
            outcome([a], [block(0, 0, 20, 15)]),  # IoU 0.75
            outcome([a, b], [a, a]),  # A duplicate and a miss: IoU 0.5
            outcome([a], []),
            outcome([], []),
            outcome([], [b]),
        ]
    )
    del metrics["boundary_iou"]
    assert metrics == pytest.approx(
        {
            "samples": 5,
            "giou": 100 * (0.75 + 0.5 + 1) / 5,
            "ciou": 100 * (300 + 400) / (400 + 800 + 400 + 400),
            "n_acc": 50,
            "t_acc": 200 / 3,
            **{"pr50": 200 / 3, "pr60": 100 / 3, "pr70": 100 / 3, "pr80": 0, "pr90": 0},
            "instance_f1": 100 * 4 / (4 + 2 + 2),
            "box_prec50": 50,
            "refusal_floor": 40,
        }
    )


@pytest.mark.parametrize("seed", range(8))
def test_boundary_iou_matches_repeated_erosion(seed):
    rng = np.random.default_rng(seed)

    def shape():
        parts = [block(*rng.integers(0, 40, 2), *rng.integers(45, 170, 2)) for _ in range(3)]
        return (parts[0] | parts[1]) & ~np.roll(parts[2], 60, axis=1)

    truth, predicted = shape(), shape()
    a, b = (m & ~binary_erosion(np.pad(m, 1), np.ones((3, 3)), iterations=4)[1:-1, 1:-1] for m in (truth, predicted))
    assert outcome([truth], [predicted]).boundary_iou == pytest.approx((a & b).sum() / (a | b).sum())
