import numpy as np
import pytest
import torch
from PIL import Image

from contour_rl.data import masks, outlines
from contour_rl.policy.config import ContourConfig
from contour_rl.policy.gad import arc_buckets, relations
from contour_rl.policy.rings import Rings, vertex_counts


def blobs(seed):
    """A mask with several parts, and often holes."""
    coarse = np.random.default_rng(seed).random((7, 9)).astype(np.float32)
    return np.asarray(Image.fromarray(coarse).resize((270, 210), Image.Resampling.BICUBIC)) > 0.55


def redrawn_iou(ring, dense):
    return masks.iou([masks.from_polygons([ring], *dense.shape)], [masks.encode(dense)]).item()


@pytest.mark.parametrize("seed", range(10))
def test_one_bridged_ring_redraws_a_mask_of_many_parts(seed):
    dense = blobs(seed)
    loops = outlines.trace(dense)
    assert len(loops) > 1
    assert redrawn_iou(outlines.bridge(loops), dense) > 0.97


def test_a_hole_stays_a_hole():
    dense = np.zeros((80, 80), bool)
    dense[:60, 10:70] = True
    dense[15:45, 25:55] = False
    ring = outlines.bridge(outlines.trace(dense))
    assert abs(outlines.signed_area(ring)) == pytest.approx(dense.sum(), rel=0.01)
    assert redrawn_iou(outlines.resample(ring, 128), dense) > 0.95


@pytest.mark.parametrize("seed", range(5))
def test_a_target_ring_is_begun_and_wound_to_lie_nearest_the_start(seed):
    rng = np.random.default_rng(seed)
    angles = np.linspace(0, 2 * np.pi, 640, endpoint=False)
    circle = np.stack([np.cos(angles), np.sin(angles)], axis=1)
    given = np.roll(2 * circle, rng.integers(640), axis=0)[:: rng.choice([1, -1])]
    np.testing.assert_allclose(outlines.align(given, circle[::20]), 2 * circle[::20], atol=0.06)


def test_vertex_counts_follow_the_perimeter_whatever_the_photos_scale():
    boxes = torch.tensor([[0, 0, 0.01, 0.01], [0, 0, 0.4, 0.4], [0, 0, 1, 1]])
    for side in (100.0, 4000.0):
        assert vertex_counts(boxes, torch.full((3, 2), side), ContourConfig()).tolist() == [64, 104, 128]


@pytest.mark.parametrize("flip", [1, -1])
def test_normals_point_outward_whichever_way_a_padded_ring_winds(flip):
    rings = Rings(torch.tensor([[0, 0, 1, 1.0]] * 2), torch.tensor([8, 16]))
    points = rings.ellipse() * torch.tensor([1, flip])
    shifted = (points + 3).masked_fill(~rings.real[..., None], 99)
    torch.testing.assert_close(rings.normals(shifted)[rings.real], 2 * points[rings.real], atol=1e-5, rtol=0)


def test_arc_buckets_depend_on_the_signed_distance_around_the_ring():
    buckets = arc_buckets(torch.arange(128), torch.tensor([64, 128]), 128)
    assert (buckets.min(), buckets.max()) == (0, 31)
    for table, length in zip(buckets, (64, 128), strict=True):
        ring = table[:length, :length]
        assert torch.equal(ring, ring.roll((5, 5), (0, 1)))
        assert len({int(ring[0, offset]) for offset in (0, 1, -1, 2, -2)}) == 5


def test_siblings_are_tagged_with_their_box_iou():
    rings = Rings(torch.tensor([[0, 0, 0.4, 0.4], [0.2, 0, 0.6, 0.4], [0.1, 0.1, 0.2, 0.2]]), torch.tensor([8] * 3))
    tags = relations(rings, torch.arange(3).expand(3, -1))
    assert tags[0, :, 4].tolist() == pytest.approx([1, 1 / 3, 1 / 16])
