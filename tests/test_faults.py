"""The rows of the fault table in docs/clusters.md that need one machine."""

import json
import random
import shutil
import signal
import subprocess
import time

import psutil
import pytest
from running import Running, assert_same_run, batches, rows
from safetensors.torch import load_file, save_file
from support import COMMAND, needs_namespaces, run

from contour_rl.cluster.checkpoints import Checkpoints
from contour_rl.data.errors import UserError
from contour_rl.data.generate import write_scenes
from contour_rl.data.scratch import Scratch
from contour_rl.policy.names import locate
from contour_rl.scripts.cli import main

NO_RAY = "cluster.address=none"


def saved(out):
    return sorted(int(path.name.removeprefix("step-")) for path in out.glob("checkpoints/step-*"))


@pytest.fixture(scope="module")
def unbroken_on_ray(short_run, tmp_path_factory):
    run(*short_run, f"out={(out := tmp_path_factory.mktemp('unbroken_on_ray'))}")
    return out


def test_a_rollout_worker_of_its_own_changes_a_run_by_rounding_alone(unbroken_on_ray, unbroken):
    """A rank that does its own rollouts learns from the prefix that it kept, which is packed in another order."""
    assert batches(unbroken_on_ray) == batches(unbroken)
    for apart, together in list(zip(rows(unbroken_on_ray), rows(unbroken), strict=True))[:3]:
        for name in ("reward/mean", "grad_norm/vlim", "grad_norm/head"):
            assert apart[name] == pytest.approx(together[name], rel=1e-3)


def test_a_run_that_loses_each_kind_of_worker_and_then_its_driver_ends_as_one_unbroken(
    short_run, unbroken_on_ray, tmp_path
):
    with Running(*short_run, f"out={tmp_path}", "cluster.timeout_seconds=8") as job:
        harms = [("Rollout worker 0", signal.SIGKILL), ("Reward worker 0", signal.SIGKILL)]
        harms += [("Reward worker 0", signal.SIGSTOP), ("Learner rank 0", signal.SIGKILL)]
        for number, (worker, harm) in enumerate(harms):
            job.until_step(tmp_path, 2 + 4 * number)
            job.signal(worker, harm)
        job.until_step(tmp_path, 19)
        family = [p for p in psutil.Process(job.process.pid).children(recursive=True) if "Agent" not in p.name()]
        job.kill()
        for line in ("Replacing rollout worker 0", "reward worker 0 has finished nothing for 8 s", "from step 12"):
            assert line in job.said
    left = psutil.wait_procs(family, 15)[1]  # Ray's two agents take a minute to give up on it.
    assert [process for process in left if process.status() != psutil.STATUS_ZOMBIE] == []
    run(*short_run, f"out={tmp_path}")
    assert_same_run(tmp_path, unbroken_on_ray)


@pytest.mark.slow
@pytest.mark.parametrize("worker", ["Rollout worker 0", "Learner rank 0"])
def test_a_hung_worker_is_replaced(short_run, unbroken_on_ray, tmp_path, worker):
    with Running(*short_run, f"out={tmp_path}", "cluster.timeout_seconds=8") as job:
        job.until_step(tmp_path, 6)
        job.signal(worker, signal.SIGSTOP)
        assert job.status() == 0
        assert f"{worker.lower()} has finished nothing for 8 s" in job.said
    assert_same_run(tmp_path, unbroken_on_ray)


def test_running_ahead_trains_every_group_once_even_when_workers_die(short_run, unbroken, tmp_path):
    with Running(*short_run, f"out={tmp_path}", "rollout.max_staleness=1", "rollout.workers=2") as job:
        for step, worker in ((6, "Rollout worker 1"), (11, "Reward worker 0")):
            job.until_step(tmp_path, step)
            job.signal(worker, signal.SIGKILL)
        job.until_step(tmp_path, 18)
        job.kill()
        assert job.said.count("Replacing") == 2
    run(*short_run, f"out={tmp_path}", "rollout.max_staleness=1", NO_RAY)
    assert batches(tmp_path) == batches(unbroken)
    staleness = [row["rollout/staleness"] for row in rows(tmp_path)]
    assert (staleness[:4], max(staleness)) == ([0, 1, 1, 1], 1)
    assert rows(tmp_path)[3]["actions/ratio"] != rows(unbroken)[3]["actions/ratio"]


@pytest.mark.slow
def test_retries_are_bounded(short_run, tmp_path):
    with Running(*short_run, f"out={tmp_path}", "cluster.retries=1", "checkpoint_every=100", "eval_every=0") as job:
        for step in (2, 6):
            job.until_step(tmp_path, step)
            job.signal("Reward worker 0", signal.SIGKILL)
        assert job.status() == 1
        assert "giving up after cluster.retries=1" in job.said


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in (1, 2, 3))])
def test_sigkill_at_a_random_moment_and_during_a_save_loses_nothing(short_run, unbroken, tmp_path, seed):
    arguments, rng = [*short_run, f"out={tmp_path}", NO_RAY], random.Random(seed)
    with Running(*arguments) as job:
        job.until_step(tmp_path, 1)
        assert main(arguments) == 1  # Two runs can't write one folder.
        job.until_step(tmp_path, rng.randrange(1, 8))
        time.sleep(rng.uniform(0, 0.3))
    with Running(*arguments) as job:
        draft = rng.choice(["checkpoints/.step-1*", ".best.contour-rl-draft-*"])
        while not list(tmp_path.glob(draft)):
            assert job.process.poll() is None
        job.kill()
    run(*arguments)
    assert_same_run(tmp_path, unbroken)
    assert not [*tmp_path.glob(".*"), *tmp_path.glob("checkpoints/.*")]


def test_the_last_two_checkpoints_and_the_best_are_kept(tmp_path):
    checkpoints = Checkpoints(tmp_path / "checkpoints", tmp_path)
    for step in (1, 2, 3, 4, 5):
        with checkpoints.saving(step, {"best": {"step": min(step, 2)}}) as draft:
            (draft / "state.safetensors").write_text(str(step))
    assert saved(tmp_path) == [2, 4, 5]
    (tmp_path / "checkpoints/step-5/checkpoint.json").write_text("")
    (tmp_path / "checkpoints/step-4/state.safetensors").unlink()
    assert checkpoints.latest().step == 2
    (tmp_path / "checkpoints/step-2/state.safetensors").write_text("3")
    with pytest.raises(UserError, match="no earlier one is whole"):
        checkpoints.latest()
    assert saved(tmp_path) == [2, 4, 5]


def test_one_flipped_bit_in_the_newest_checkpoint_falls_back_to_the_one_before(short_run, unbroken, tmp_path):
    out = shutil.copytree(unbroken, tmp_path / "moved", ignore=shutil.ignore_patterns("final"))
    content = bytearray((state := out / "checkpoints/step-24/state.safetensors").read_bytes())
    content[-1000] ^= 1
    state.write_bytes(content)
    assert (
        "Falling back to step 20, as the checkpoint of step 24 is damaged"
        in run(*short_run, f"out={out}", NO_RAY).stderr
    )
    assert_same_run(out, unbroken)


@needs_namespaces
def test_a_full_disk_stops_the_run_with_the_cause_and_it_resumes_once_there_is_room(short_run, unbroken, tmp_path):
    (disk := tmp_path / "disk").mkdir()
    script = f'mount -t tmpfs -o size=12m none {disk} && "$@"; code=$?; cp -r {disk}/run {tmp_path}; exit $code'
    command = ["unshare", "--mount", "sh", "-c", script, "-", *COMMAND, *short_run, f"out={disk}/run", NO_RAY]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, "Traceback" in done.stderr) == (1, False), done.stderr
    assert "No space left on device" in done.stderr.splitlines()[-1]
    assert "Resuming" in run(*short_run, f"out={tmp_path}/run", NO_RAY).stderr
    assert_same_run(tmp_path / "run", unbroken)


def test_a_supervised_stage_saves_on_sigterm_and_resumes_exactly(scenes, tmp_path):
    arguments = ["sft", "tiny", f"data={scenes}", "steps=12", "expressions_per_step=8", "sft.dropout=0.1", NO_RAY]
    run(*arguments, f"out={tmp_path}/whole")
    with Running(*arguments, f"out={tmp_path}/cut") as job:
        job.until_step(tmp_path / "cut", 2)
        job.process.terminate()
        assert job.status() == 130
    assert saved(tmp_path / "cut") == [len(rows(tmp_path / "cut"))]
    run(*arguments, f"out={tmp_path}/cut")
    assert_same_run(tmp_path / "cut", tmp_path / "whole")


def test_other_data_or_weights_are_refused_by_name_but_they_may_move_and_steps_may_rise(
    short_run, unbroken, tmp_path, capsys
):
    out, model = shutil.copytree(unbroken, tmp_path / "run"), shutil.copytree(locate("tiny")[0], tmp_path / "model")
    arguments = [*short_run, f"out={out}", f"model={model}", NO_RAY, "steps=25"]
    write_scenes(tmp_path / "other", train=4, val=3, seed=97)
    other = shutil.copytree(model, tmp_path / "other model")
    save_file(
        {name: 2 * weight for name, weight in load_file(model / "tower.safetensors").items()},
        other / "tower.safetensors",
    )
    for change, message in {
        f"data={tmp_path}/other": "another data: what",
        f"model={other}": "another model: what",
        "mix.train=2": "mix.train=1.0, not 2.0",
        "rollout.temperature=1": "rollout.temperature=0.5, not 1.0",
    }.items():
        assert main([*arguments, change]) == 1
        assert message in capsys.readouterr().err
    assert_same_run(out, unbroken)
    assert "from step 24" in run(*arguments).stderr
    assert len(rows(out)) == json.loads((out / "summary.json").read_text())["steps"] == 25


def test_steps_that_are_not_finite_are_skipped_and_five_in_a_row_stop_the_run(scenes, tmp_path):
    arguments = ["sft", "tiny", "stage=1", f"data={scenes}", f"out={tmp_path}", "expressions_per_step=4", NO_RAY]
    with Running(*arguments, "learner.vlim_rate=1e30", "learner.muon=false", "checkpoint_every=1") as job:
        assert job.status() == 1
        assert "Skipped step 2" in job.said
        assert "not finite in 5 steps in a row" in job.said
    assert [row["learner/skipped"] for row in rows(tmp_path)] == [0, 1, 1, 1, 1]


def test_check_tries_the_placement_and_leaves_nothing(short_run, tmp_path):
    done = run(*short_run[:2], "--check", *short_run[2:], f"out={tmp_path}/run", "learner.workers=2")
    for line in (
        "The plan: 2 learner ranks",
        "collectives: all 2",
        "weight sync: all 3",
        "storage:",
        "memory: rollout",
    ):
        assert line in done.stderr
    assert (done.stderr.count("log-probs are"), done.stdout, list(tmp_path.iterdir())) == (
        2,
        "All checks passed.\n",
        [],
    )


@pytest.mark.slow
def test_a_rank_that_does_the_rollouts_too_is_replaced_with_them(short_run, unbroken, tmp_path):
    """This is the plan on one GPU."""
    with Running(*short_run, f"out={tmp_path}", "cluster.share_gpus=true") as job:
        job.until_step(tmp_path, 6)
        job.signal("Learner rank 0", signal.SIGKILL)
        assert job.status() == 0
        assert "doing the rollouts too" in job.said
        assert "Rollout worker" not in job.said
    assert_same_run(tmp_path, unbroken)


def test_the_scratch_folder_of_a_killed_run_is_swept_and_that_of_a_live_one_is_not(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    code = "import os; from contour_rl.data.scratch import Scratch; s = Scratch('dead'); os._exit(0)"
    live = Scratch("live")
    subprocess.run([COMMAND[0], "-c", code], env={"TMPDIR": str(tmp_path)}, check=True)
    assert len(list(tmp_path.iterdir())) == 2
    Scratch("live").close()
    assert list(tmp_path.iterdir()) == [live.path]
    live.close()
    assert list(tmp_path.iterdir()) == []
