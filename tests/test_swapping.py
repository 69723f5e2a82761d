"""Whole runs with users' rewards, and the commands that try and swap them."""

import json
import os
import re
import shutil
import zlib
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from running import Running, rows
from support import printed, run

from contour_rl.data.generate import scene_samples
from contour_rl.data.store import write_dataset
from contour_rl.scripts.cli import main

EXAMPLES = Path(__file__).parent.parent / "examples/rewards"
LARGEST, ROUNDNESS = f"{EXAMPLES}/largest.py:largest", f"{EXAMPLES}/shape.py:roundness"
NO_RAY = "cluster.address=none"
BOXES_ONLY = ["learner.vlim_rate=1e-3", "learner.head_rate=0", "learner.final_rate_share=1"]
BOXES_ONLY += ["rollout.temperature=1", "groups_per_step=8", "expressions_per_image=2"]


@pytest.fixture(scope="module")
def crowded(tmp_path_factory):
    """Expressions with several targets."""
    photos = ([sample for sample in scene_samples("train", n, 96) if len(sample.targets) > 1] for n in range(200))
    write_dataset(folder := tmp_path_factory.mktemp("crowded") / "data", filter(None, photos))
    return folder


def boxes_an_answer(out, steps):
    log = pd.read_parquet(out / "rollouts")
    return log[log.step.isin(steps)].boxes.map(len).mean()


def test_a_reward_swapped_in_mid_run_moves_the_policy_and_survives_a_resume(crowded, tmp_path, capsys):
    out, mine = tmp_path / "run", Path(shutil.copy(EXAMPLES / "largest.py", tmp_path))
    (tmp_path / "broken.py").write_text(
        "def f(rollout):\n    return rollout.mask.sum()\ndef flat(rollout):\n    return 1\n"
    )
    arguments = ["train", "tiny", f"data={crowded}", f"out={out}", *BOXES_ONLY, "steps=70", "checkpoint_every=15"]
    with Running(*arguments, "rollout.max_staleness=1", "scoring.workers=2") as job:
        job.until_step(out, 3)
        for spec, objection in (("f", "no attribute 'mask'"), ("flat", "the same score")):
            assert main(["reward", "set", str(out), f"{tmp_path}/broken.py:{spec}"]) == 1
            assert objection in capsys.readouterr().err
        assert main(["reward", "set", str(out), f"0.01 * {mine}:largest"]) == 0
        first, second = json.loads((out / "rewards.json").read_text())
        start = second["from_step"]
        job.until_step(out, start + 2)
    mine.unlink()
    assert (first["spec"], second["terms"][0]["source"]) == ("dect", (EXAMPLES / "largest.py").read_text())
    run(*arguments, NO_RAY)
    log = pd.read_parquet(out / "rollouts")
    assert log.groupby("step").size().to_dict() == dict.fromkeys(range(1, 71), 64)
    assert [[name for name, _ in terms] for terms in log.terms] == [
        ["dect" if s < start else "largest"] for s in log.step
    ]
    before, after = boxes_an_answer(out, range(start)), boxes_an_answer(out, range(61, 71))
    print(f"swapped at {start}: {before:.2f} boxes, then {after:.2f}")
    assert after < 1.5 < 1.8 < before


@pytest.mark.slow
@pytest.mark.parametrize(("spec", "fewer"), [(LARGEST, True), (f"0.01 * {LARGEST}", True), ("dect", False)])
def test_a_reward_for_the_largest_object_teaches_that_and_dect_does_not(crowded, tmp_path, spec, fewer):
    run("train", "tiny", f"data={crowded}", f"out={tmp_path}", *BOXES_ONLY, "steps=40", f"reward={spec}", NO_RAY)
    before, after = (boxes_an_answer(tmp_path, steps) for steps in (range(4), range(31, 41)))
    print(f"{before:.2f} boxes, then {after:.2f}")
    assert before > 1.8
    assert (after < 1.5) == fewer


def test_a_reward_for_shape_alone_moves_the_contours_while_the_boxes_are_held(scenes, tmp_path):
    arguments = [f"data={scenes}", f"out={tmp_path}", "learner.vlim_rate=0", "steps=30", "groups_per_step=8", NO_RAY]
    run("train", "tiny", *arguments, "expressions_per_image=2", f"reward={ROUNDNESS}")
    log = pd.read_parquet(tmp_path / "rollouts")
    log = log[log.boxes.map(len) > 0]
    before, after = log[log.step <= 3].reward.mean(), log[log.step > 25].reward.mean()
    print(f"roundness {before:.3f}, then {after:.3f}")
    assert after > before + 0.05
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert summary["after"]["box_prec50"] == summary["before"]["box_prec50"]


def test_failing_groups_are_dropped_counted_and_shown_once_and_too_many_stop_the_run(short_run, tmp_path, capsys):
    (tmp_path / "reward.py").write_text(
        "def picky(rollout):\n    return len(rollout.boxes) / (not rollout.id.endswith('-0'))\n"
    )
    (tmp_path / "rule.py").write_text("def centred(group):\n    return group.rewards - group.rewards.mean()\n")
    arguments = [*short_run, "out=run", "reward=dect + reward.py:picky", "grpo.advantage=rule.py:centred", NO_RAY]
    with Running(*arguments, "scoring.max_failure_rate=0.1", cwd=tmp_path) as job:
        assert job.status() == 1
        assert (job.said.count("Traceback"), job.said.count("ZeroDivisionError")) == (1, 1)
        assert "as the reward failed on" in job.said.splitlines()[-1]
    out, log = tmp_path / "run", pd.read_parquet(tmp_path / "run/rollouts")
    failed = printed(capsys, "status", out)["summary"]["failed_groups"]
    assert failed == sum(8 * row["reward/failed"] for row in rows(out)) == 8 * len(rows(out)) - len(log) / 4 > 6
    assert not log.id.str.endswith("-0").any()
    learned = log.assign(checksum=[zlib.crc32(name.encode()) for name in log.id]).groupby("step").checksum.mean()
    assert [row["batch/checksum"] for row in rows(out)] == pytest.approx(learned.tolist())

    (tmp_path / "reward.py").write_text("def picky(rollout):\n    return 0.5\n")
    with Running(*arguments, cwd=tmp_path) as job:
        assert job.status() == 1
        assert "another reward, or another source of it" in job.said
    assert main(["reward", "set", str(out), f"dect + {tmp_path}/reward.py:picky"]) == 0
    assert "when it is resumed" in capsys.readouterr().out
    run(*arguments, "steps=12", cwd=tmp_path)
    assert (rows(out)[-1]["reward/failed"], rows(out)[-1]["reward_terms/picky"]) == (0, 0.5)


def test_a_long_stretch_with_no_signal_stops_the_run(short_run, tmp_path):
    (tmp_path / "reward.py").write_text("def flat(rollout):\n    return 1\n")
    with Running(*short_run, "out=run", "reward=reward:flat", "grpo.max_idle_steps=3", NO_RAY, cwd=tmp_path) as job:
        assert job.status() == 1
        assert "saved at step 3, as no group has given a learning signal for 3 steps" in job.said


def test_trying_the_runs_own_reward_gives_back_what_was_logged(unbroken, capsys):
    found, log = (
        printed(capsys, "reward", "try", unbroken, "dect", "--groups", 1000),
        pd.read_parquet(unbroken / "rollouts"),
    )
    assert (found["groups"], found["steps"], found["rank_agreement"]) == (24 * 8, [1, 24], pytest.approx(1, abs=0.01))
    assert found["new"]["mean"] == pytest.approx(log.reward.mean(), abs=1e-4)
    for name, key in (("grounding signal", "signal/grounding"), ("contour signal", "signal/contours")):
        assert found["new"][name] == pytest.approx(np.mean([row[key] for row in rows(unbroken)]), abs=0.01)
    assert found["degenerate"]["no target, always"] == pytest.approx((log.targets == 0).mean())
    assert printed(capsys, "reward", "try", unbroken, "0 * count - dect")["rank_agreement"] == pytest.approx(
        -1, abs=0.01
    )


def test_trying_a_reward_that_can_be_gamed_says_so_and_loads_no_model(unbroken, tmp_path):
    (tmp_path / "reward.py").write_text(
        "def recall(r):\n    return (r.masks.any(0) & r.targets).sum() / max(1, r.targets.sum())\n"
    )
    done = run(
        "reward", "try", unbroken, "reward.py:recall", cwd=tmp_path, env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}
    )
    assert ["beats" in line for line in done.stdout.splitlines() if "whole photo" in line or "always" in line] == [
        False,
        True,
    ]
    assert not re.search(r"\| +torch$", done.stderr, re.MULTILINE)
    assert Image.open(tmp_path / "runs/reward-1/disagreements.png").width > 1000
