from dataclasses import replace

import numpy as np
import pytest
import torch
from support import as_batch, loss_of, mixed_samples, tiny

from contour_rl.data import masks
from contour_rl.data.tally import Tally
from contour_rl.policy.checkpoint import load_policy
from contour_rl.policy.rings import Rings, grid_points
from contour_rl.sft import losses
from contour_rl.sft.config import SftConfig
from contour_rl.sft.objective import WEIGHTS, Supervised
from contour_rl.sft.targets import jitter, make_targets

RINGS = Rings(torch.tensor([[0.2, 0.3, 0.6, 0.9]] * 2), torch.tensor([32, 48]))


def test_signed_distance_matches_a_loop_over_edges():
    torch.manual_seed(0)
    points = RINGS.ellipse() * (1 + 0.4 * torch.randn(2, 48, 1))
    found, cells = losses.signed_distance(RINGS, points, 12), grid_points(12, 1.6).numpy()
    for ring, count, row in zip(points.numpy(), (32, 48), found, strict=True):
        for cell, value in zip(cells, row.tolist(), strict=True):
            gaps, inside = [], False
            for a, b in zip(ring[:count], np.roll(ring[:count], -1, axis=0), strict=True):
                along = np.clip((cell - a) @ (b - a) / ((b - a) @ (b - a)), 0, 1)
                gaps.append(np.linalg.norm(a + along * (b - a) - cell))
                if (a[1] > cell[1]) != (b[1] > cell[1]):
                    inside ^= bool(a[0] + (cell[1] - a[1]) * (b[0] - a[0]) / (b[1] - a[1]) < cell[0])
            assert value == pytest.approx(min(gaps) * (1 if inside else -1), abs=1e-4)


def test_signed_distance_has_the_right_gradient():
    torch.manual_seed(1)
    rings = Rings(torch.tensor([[0, 0, 1, 1.0]]), torch.tensor([8]))
    points = (rings.ellipse() + 0.05 * torch.randn(1, 8, 2)).double().requires_grad_()
    torch.set_default_dtype(torch.float64)
    try:
        assert torch.autograd.gradcheck(lambda p: losses.signed_distance(rings, p, 8), points)
    finally:
        torch.set_default_dtype(torch.float32)


def test_the_ideal_path_has_no_loss_on_a_large_photo_that_is_not_square():
    start = RINGS.ellipse()
    truth = masks.from_ring(RINGS.to_photo(0.7 * start + 0.1)[1].numpy(), 900, 2500)
    targets = make_targets([truth] * 2, RINGS, 64)
    torch.testing.assert_close(
        (targets.ring - 0.1).norm(dim=-1)[RINGS.real], torch.full((80,), 0.35), atol=0.01, rtol=0
    )
    expected = (0.35 - (grid_points(16, 1.6) - 0.1).norm(dim=-1)).clamp(-0.25, 0.25)
    torch.testing.assert_close(targets.distance[0], expected, atol=0.01, rtol=0)

    ideal = torch.stack([start.lerp(targets.ring, min(1, step / 4)) for step in range(9)], dim=1)
    still = start[:, None].expand_as(ideal)
    assert losses.trajectory(RINGS, ideal, targets.ring, 4).max() < 1e-6
    assert losses.trajectory(RINGS, still, targets.ring, 4).min() > 0.02
    assert losses.region(RINGS, ideal, targets.region, 4, 64).max() < 0.08
    assert losses.region(RINGS, still, targets.region, 4, 64).tolist() == pytest.approx([0.51] * 2, abs=0.03)


def test_shape_terms_of_a_regular_ring():
    sag = [0.5 * (1 - np.cos(2 * np.pi / count)) * 4 / np.pi for count in (32, 48)]
    assert losses.smoothness(RINGS, RINGS.ellipse()).tolist() == pytest.approx(sag, rel=0.01)
    assert losses.spacing(RINGS, RINGS.ellipse()).max() < 1e-9
    assert losses.spacing(RINGS, RINGS.ellipse() * torch.tensor([1, 0.2])).min() > 1e-4


def test_the_router_term_prefers_firm_varied_and_deepening_routes():
    deepening = torch.eye(4)[None]
    assert losses.router(deepening).item() == pytest.approx(-0.01 * np.log(4) - 0.01)
    assert losses.router(deepening.flip(1)).item() == pytest.approx(-0.01 * np.log(4) - 0.01 + 0.001)
    assert losses.router(deepening[:, :1].expand(1, 4, 4)).item() == pytest.approx(-0.01)


@pytest.mark.parametrize(("progress", "reach"), [(0, 0.05), (0.5, 0.075), (9, 0.1)])
def test_jitter_grows_from_5_to_10_percent(progress, reach):
    boxes = np.tile([0.2, 0.2, 0.4, 0.8], (500, 1))
    moved = np.abs(jitter(boxes, progress, np.random.default_rng(0)) - boxes).max(axis=0)
    assert moved == pytest.approx(reach * np.array([0.2, 0.6, 0.2, 0.6]), rel=0.03)


def test_micro_batches_add_up_to_the_whole_loss_and_every_term_is_in_it():
    objective, tally = Supervised(tiny(), SftConfig(dropout=0, region_grid=16), stage=2, seed=0), Tally()
    lessons = objective.prepare(1, as_batch(mixed_samples()), tally)
    whole = loss_of(objective, lessons, tally).item()
    terms = {name.removeprefix("loss/"): value for name, value in tally.means().items()}
    assert whole == pytest.approx(terms["cross_entropy"] + sum(WEIGHTS[name] * terms[name] for name in WEIGHTS))
    # The router's entropy alone is taken within a micro-batch.
    assert sum(loss_of(objective, [one], Tally()).item() for one in lessons) == pytest.approx(whole, abs=2e-3)


def test_each_target_is_paired_with_its_own_box_in_whatever_order_they_are_listed():
    objective = Supervised(tiny(), SftConfig(dropout=0, region_grid=16), stage=2, seed=0)
    sample = mixed_samples()[0]
    given = [sample, replace(sample, targets=sample.targets[::-1])]
    first, second = (
        loss_of(objective, objective.prepare(1, as_batch([one]), Tally()), Tally()).item() for one in given
    )
    assert first == pytest.approx(second)


def test_from_its_silent_start_every_weight_of_the_contour_head_comes_to_learn():
    policy = load_policy("tiny-untrained", torch.device("cpu"))
    objective = Supervised(policy, SftConfig(region_grid=16), stage=2, seed=0)
    optimiser = torch.optim.Adam(policy.contour.parameters(), 1e-3)
    for step in range(1, 5):
        optimiser.zero_grad()
        loss_of(objective, objective.prepare(step, as_batch(mixed_samples()), Tally()), Tally()).backward()
        optimiser.step()
    assert [name for name, parameter in policy.contour.named_parameters() if not parameter.grad.any()] == []
