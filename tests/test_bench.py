"""The benchmark does all of the work, on the stated workload. Nothing here is judged by a clock."""

import json
from statistics import fmean

import pytest
import torch
from support import run

from contour_rl.cluster.config import SftRun, TrainRun
from contour_rl.data import workload
from contour_rl.data.errors import UserError
from contour_rl.policy.checkpoint import load_policy
from contour_rl.policy.model import Policy
from contour_rl.policy.stand_ins import SIZES, stand_in
from contour_rl.scripts import bench
from contour_rl.scripts.cli import main
from contour_rl.scripts.configs import load_config


def test_it_prints_one_object_whose_stages_make_up_the_step():
    found = json.loads(run("bench", "--size", "tiny", "--json", "steps=2", "groups_per_step=4").stdout)
    assert found["speedup"] == pytest.approx(found["baseline_ms_per_group"] / found["ms_per_group"])
    assert min(found["stages_ms_per_group"].values()) > 0
    assert sum(found["stages_ms_per_group"].values()) <= found["ms_per_group"]
    assert min(found["mfu"], found["gflop_per_group"], found["peak_host_gib"]) > 0


@pytest.mark.parametrize("fault", [{"rollout/boxes": 1.9}, {"signal/contours": 0.9}, {"grad_norm/vlim": 0}])
def test_a_step_that_skipped_work_is_refused(fault):
    row = {"step": 1, "rollout/boxes": 2, "reward/failed": 0, "learner/skipped": 0}
    row |= dict.fromkeys(("signal/grounding", "signal/contours", "grad_norm/vlim", "grad_norm/head"), 1)
    bench._require_all_work(row, config := load_config(TrainRun, "tiny"), 2)
    with pytest.raises(UserError, match="skipped work"):
        bench._require_all_work(row | fault, config, 2)


def test_it_never_writes_to_a_users_folder(tmp_path, capsys):
    assert main(["bench", f"out={tmp_path}"]) == 1
    assert "bench sets out itself" in capsys.readouterr().err


def test_the_paper_stand_in_has_the_published_size_and_the_stated_workload():
    tokenizer = load_policy("random-tiny-2", torch.device("cpu")).vlim.prompter.tokenizer
    with torch.device("meta"):
        vlim = Policy(stand_in("random-paper-2"), tokenizer, torch.bfloat16).vlim
    counts = [sum(p.numel() for p in part.parameters()) for part in (vlim.tower, vlim.projector, vlim.language)]
    assert counts == [416_866_032, 13_644_800, 3_087_464_448]
    samples, prompter = [own[0] for own in workload.photos(32, 1)], vlim.prompter
    grids = [vlim.patcher.grid(sample.photo.width, sample.photo.height) for sample in samples]
    assert fmean(rows * columns for rows, columns in grids) == pytest.approx(414, rel=0.01)
    text = fmean(len(prompter.opening) + 1 + len(prompter.branch(sample.expression).ids) for sample in samples)
    assert text == pytest.approx(54, abs=1.5)
    assert vlim.config.contour.min_vertices == 128


def test_the_small_stand_in_has_the_small_presets_sizes():
    preset = load_config(SftRun, "small").architecture.model_dump(exclude={"ssvg"})
    assert SIZES["small"].model_dump(include=set(preset)) == preset
