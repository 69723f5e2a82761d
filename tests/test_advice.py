"""More workers are advised only where they would have somewhere to run."""

import json
import os
import shutil

import pytest
from support import printed, run

from contour_rl.cluster.config import SftRun, TrainRun
from contour_rl.cluster.folder import saved_room
from contour_rl.cluster.hosts import room_for_workers
from contour_rl.cluster.plan import plan_sft, plan_train
from contour_rl.scripts.configs import load_config

LEARNER, ROLLOUT, REWARD = "learner.workers", "rollout.workers", "scoring.workers"


@pytest.mark.parametrize(
    ("settings", "cores", "gpus", "advised"),
    [
        ("", 1, 0, []),
        ("", 2, 0, [LEARNER, ROLLOUT, REWARD]),
        ("rollout.workers=2", 2, 0, [LEARNER, REWARD]),
        ("rollout.max_staleness=1", 3, 0, []),
        ("rollout.max_staleness=1", 4, 0, [LEARNER, ROLLOUT, REWARD]),
        ("", 16, 1, [REWARD]),
        ("", 16, 4, [REWARD]),
        ("", 5, 4, []),
        ("learner.workers=1 rollout.workers=1", 16, 4, [LEARNER, ROLLOUT, REWARD]),
        ("cluster.gpus=2", 16, 4, [f"{LEARNER} and cluster.gpus", f"{ROLLOUT} and cluster.gpus", REWARD]),
        ("cluster.gpus=2 cluster.share_gpus=true", 16, 4, [REWARD]),
        ("scoring.use_gpu=true", 16, 2, []),
        ("scoring.use_gpu=true", 16, 4, [REWARD]),
    ],
)
def test_a_stage_has_room_if_its_next_worker_would_have_a_core_and_a_gpu(settings, cores, gpus, advised):
    config = load_config(TrainRun, "tiny", ["groups_per_step=64", *settings.split()])
    plan = plan_train(config, config.cluster.gpus or gpus)
    assert list(room_for_workers(config, plan, cores, gpus).values()) == advised


def test_a_supervised_stage_has_room_only_for_ranks():
    config = load_config(SftRun, "tiny", [])
    assert room_for_workers(config, plan_sft(config, 0), 2, 0) == {"learner": LEARNER}
    assert room_for_workers(config, plan_sft(config, 1), 16, 1) == {}


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two cores")
def test_a_private_ray_goes_by_the_real_cores_and_status_by_the_folder(scenes, tmp_path, capsys):
    out, sizes = tmp_path / "run", ["steps=1", "groups_per_step=2", "eval_expressions=2", "scoring.workers=2"]
    run("train", "tiny", f"data={scenes}", f"out={out}", *sizes, env=os.environ | {"SLURM_CPUS_PER_TASK": "2"})
    assert saved_room(out) == {"learner": LEARNER, "rollout": ROLLOUT}

    def advice(folder, stage):
        (folder / "metrics.jsonl").write_text(json.dumps({"step": 1, "time/step_s": 1, f"time/{stage}_s": 1}) + "\n")
        return printed(capsys, "status", folder)["bottleneck"]

    assert advice(out, "rollout").endswith("raise rollout.workers.")
    assert "use a cheaper reward" in advice(out, "reward")
    old = shutil.copytree(out, tmp_path / "older")
    fields = json.loads((old / "run.json").read_text())
    (old / "run.json").write_text(json.dumps({key: value for key, value in fields.items() if key != "room"}))
    assert ".workers" not in advice(old, "rollout")
