"""Whole commands, as users run them."""

import json
import os
import shlex
import shutil
import signal
import subprocess
import time

import psutil
import pytest
import torch
from PIL import Image
from running import rows, weights
from support import COMMAND, mixed_samples, needs_vllm, printed, run
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from contour_rl.data import masks
from contour_rl.scripts.cli import main

STEPS = 6


def settings(data, out, *more):
    return [f"data={data}", f"out={out}", f"steps={STEPS}", "eval_split=val", "expressions_per_image=2", *more]


@pytest.fixture(scope="module")
def demo(scenes, tmp_path_factory):
    out = tmp_path_factory.mktemp("runs") / "my [demo] run"
    return out, run("demo", *settings(scenes, out))


def test_the_demo_leaves_a_whole_run_folder_and_its_next_command_works(demo, scenes, capsys):
    out, done = demo
    summary = json.loads((out / "summary.json").read_text())
    assert [row["step"] for row in rows(out)] == list(range(1, STEPS + 1))
    assert all(0 < row["reward/mean"] < 1 < row["throughput/rollouts_per_s"] for row in rows(out))
    scalars = EventAccumulator(str(out / "tensorboard")).Reload().Scalars("reward/mean")
    assert [scalar.value for scalar in scalars] == pytest.approx([row["reward/mean"] for row in rows(out)])
    assert Image.open(out / "contours.png").width > 1000
    assert f"{summary['after']['giou']:.1f}" in done.stdout

    assert summary["before"] == pytest.approx(printed(capsys, "eval", "tiny", scenes, "--split", "val"), abs=0.01)
    assert summary["after"] == pytest.approx(
        printed(capsys, "eval", *shlex.split(done.stdout.splitlines()[-1])[3:]), abs=0.01
    )
    assert printed(capsys, "eval", out / "best", scenes, "--split", "val", "--true-boxes")["box_prec50"] == 100


def test_a_changed_setting_is_refused_by_name_and_nothing_is_lost(demo, scenes, capsys):
    out, _ = demo
    before = (out / "config.yaml").read_text(), rows(out)
    assert main(["train", str(out / "config.yaml"), "seed=5"]) == 1
    assert "seed=0, not 5" in capsys.readouterr().err
    assert main(["train", "tiny", *settings(scenes, scenes)]) == 1
    assert "is not a run folder" in capsys.readouterr().err
    assert ((out / "config.yaml").read_text(), rows(out)) == before


def test_a_finished_run_whose_checkpoints_were_deleted_is_not_overwritten(demo, tmp_path, capsys):
    out = shutil.copytree(demo[0], tmp_path / "copy", ignore=shutil.ignore_patterns("checkpoints"))
    assert main(["train", str(out / "config.yaml"), f"out={out}"]) == 1
    assert "holds a finished run" in capsys.readouterr().err
    assert rows(out) == rows(demo[0])


def test_ctrl_c_leaves_no_process_and_the_resumed_run_ends_as_one_never_stopped(demo, scenes, tmp_path):
    arguments = ["train", "tiny", *settings(scenes, tmp_path)]
    with subprocess.Popen([*COMMAND, *arguments], start_new_session=True, stderr=subprocess.PIPE, text=True) as process:
        while not (tmp_path / "metrics.jsonl").exists() or not (tmp_path / "metrics.jsonl").stat().st_size:
            assert process.poll() is None, process.stderr.read()
            time.sleep(0.02)
        family = psutil.Process(process.pid).children(recursive=True)
        os.killpg(process.pid, signal.SIGINT)
        errors = process.communicate(timeout=120)[1]
    assert (process.returncode, "Traceback" in errors) == (130, False), errors
    assert len(family) >= 5
    assert [p for p in family if p.is_running() and p.status() != psutil.STATUS_ZOMBIE] == []
    stopped_at = len(rows(tmp_path))
    assert stopped_at < STEPS

    assert f"from step {stopped_at}" in run(*arguments).stderr
    assert [row["reward/mean"] for row in rows(tmp_path)] == [row["reward/mean"] for row in rows(demo[0])]
    torch.testing.assert_close(weights(tmp_path), weights(demo[0]), atol=0, rtol=0)


@pytest.mark.parametrize("engine", ["torch", pytest.param("vllm", marks=needs_vllm)])
def test_stage_three_makes_the_outlines_better_on_held_out_scenes(tmp_path, engine):
    run("demo", "--out", tmp_path, "steps=60", "seed=11", f"rollout.engine={engine}")
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert summary["before"]["giou"] > summary["before"]["refusal_floor"] + 30
    # So short a run moves gIoU by little more than a few changed refusals do. The outlines improve well beyond that.
    assert summary["after"]["boundary_iou"] > summary["before"]["boundary_iou"] + 1
    assert max(row["rollout/engine_mismatch"] for row in rows(tmp_path)) < 1e-3


def all_stages(data, split, folder, capsys):
    """Each stage's result is the next one's model."""
    common = [f"data={data}", "steps=3", "eval_expressions=16", "cluster.address=none"]
    run("sft", "tiny", "stage=1", f"out={folder}/1", *common)
    assert main(["train", "tiny", f"model={folder}/1/final", f"out={folder}/3", *common]) == 1
    assert "run contour-rl sft" in capsys.readouterr().err
    run("sft", "tiny", "stage=2", f"model={folder}/1/final", f"out={folder}/2", *common)
    run("train", "tiny", f"model={folder}/2/final", f"out={folder}/3", *common)
    first, second, third = (weights(folder / stage) for stage in "123")
    moved = {tuple(name.split(".")[:2]) for name in second if not second[name].equal(third[name])}
    assert moved == {("adapter_model", "base_model"), ("heads", "projector"), ("heads", "contour")}
    assert all(first[name].equal(third[name]) for name in first if name.startswith(("tower", "model")))
    return printed(capsys, "eval", folder / "3/final", data, "--split", split, "--true-boxes")


def test_all_stages_from_an_untrained_model_on_imported_photos_of_mixed_sizes(tmp_path, capsys):
    lines = []
    for number, sample in enumerate(mixed_samples()):
        (tmp_path / f"{number}.png").write_bytes(sample.photo.encoded)
        found = [{"segmentation": masks.to_json(mask)} for mask in sample.masks]
        fields = {"expression": sample.expression, "split": "val" if number < 2 else "train", "instances": found}
        lines.append(json.dumps({"image": f"{number}.png", **fields}))
    (tmp_path / "mine.jsonl").write_text("\n".join(lines))
    assert main(["data", "import", str(tmp_path / "mine.jsonl"), "--out", str(tmp_path / "data")]) == 0
    assert all_stages(tmp_path / "data", "val", tmp_path, capsys)["samples"] == 2


def test_all_stages_on_real_photos(real_data, tmp_path, capsys):
    assert main(["data", "import", str(real_data / "refer"), "--out", str(tmp_path / "refer")]) == 0
    assert main(["data", "show", str(tmp_path / "refer")]) == 0
    # A few steps leave the ellipses, which score about 62 on these photos if the masks line up.
    assert all_stages(tmp_path / "refer", "refcocog/val", tmp_path, capsys)["giou"] > 55
