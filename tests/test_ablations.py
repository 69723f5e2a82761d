"""Each switch that an ablation uses changes what it says, and every study is a valid config."""

from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from support import mixed_samples

from contour_rl.cluster.config import SftRun, TrainRun
from contour_rl.data import masks
from contour_rl.policy.checkpoint import load_policy
from contour_rl.policy.config import TINY_CONFIG, Architecture
from contour_rl.policy.inference import true_answers
from contour_rl.policy.packing import Query
from contour_rl.policy.readout import read_out
from contour_rl.policy.rings import Rings, grid_points
from contour_rl.scripts.configs import load_config
from contour_rl.sft.targets import REGION_EXTENT, make_targets

STUDIES = yaml.safe_load((Path(__file__).parents[1] / "benchmarks/ablations.yaml").read_text())


def observed(**switches):
    """An untrained head that moves its rings, and what it sees of one sample."""
    sizes = Architecture(contour=TINY_CONFIG.contour.model_copy(update=switches))
    policy, sample = load_policy("tiny-untrained", torch.device("cpu"), sizes=sizes), mixed_samples()[0]
    policy.contour.decoder.action.reset_parameters()
    reading = policy.vlim([Query(*policy.vlim.look([sample.photo]), sample.expression, true_answers(sample))])
    return policy, policy.contour.observe(read_out(policy.vlim, reading))


@pytest.mark.parametrize("again", [True, False])
def test_frozen_observations_are_those_of_the_first_cycle(again):
    policy, scene = observed(observe_again=again)
    profiles = []
    policy.contour.sampler.register_forward_hook(lambda _, __, output: profiles.append(output))
    policy.contour.evolve(scene)
    assert profiles[0].equal(profiles[1]) != again


def test_with_no_normal_sampling_a_vertex_sees_only_its_own_pixel():
    policy, scene = observed(profile_samples=1)
    points, sampler = scene.rings.ellipse(), policy.contour.sampler
    own = sampler.project(scene.pixels.sample(scene.rings.to_photo(points)))
    torch.testing.assert_close(sampler(scene.pixels, scene.rings, points), own)


@pytest.mark.parametrize(("routing", "blocks"), [(True, {0, 1, 2, 3}), (False, {3})])
def test_with_no_routing_every_layer_reads_the_last_block(routing, blocks):
    policy, scene = observed(routing=routing)
    assert {policy.vlim.routed_blocks[route] for route in policy.contour.evolve(scene).routes.ravel()} == blocks


@pytest.mark.parametrize(("parts", "right_edge"), [("bridged", 90), ("largest", 50)])
def test_a_largest_part_ring_leaves_the_other_parts_out(parts, right_edge):
    dense = np.zeros((100, 100), bool)
    dense[10:90, 10:50] = dense[30:70, 70:90] = True
    rings = Rings(torch.tensor([[0.1, 0.1, 0.9, 0.9]]), torch.tensor([64]))
    targets = make_targets([masks.encode(dense)], rings, 64, parts)
    for points in (targets.ring, grid_points(64, REGION_EXTENT)[None, targets.region[0] > 0]):
        assert 100 * rings.to_photo(points)[..., 0].max().item() == pytest.approx(right_edge, abs=2)


@pytest.mark.parametrize("name", STUDIES)
def test_the_variants_of_a_study_are_valid_and_all_differ(name):
    study, configs = STUDIES[name], set()
    for own in study["variants"].values():
        command, preset, *settings = (own if own.startswith("sft ") else f"{study['command']} {own}").split()
        config = load_config(SftRun if command == "sft" else TrainRun, preset, settings)
        configs.add(config.model_dump_json(exclude_unset=True))
    assert len(configs) == len(study["variants"])
