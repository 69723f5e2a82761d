"""What a run shows of itself."""

import io
import json
import os
import re
import secrets
import subprocess
import sys
import urllib.request
from importlib.util import find_spec

import pandas as pd
import pyarrow as pa
import pytest
from PIL import Image
from running import Running, rows
from support import printed, run
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from contour_rl.monitor.rollouts import RolloutLog
from contour_rl.monitor.status import summarise

DELAYING = """
import sys, time
from contour_rl.cluster import roles
from contour_rl.scripts.cli import main

def delayed(build, method, first):
    def slowed(*given):
        worker = build(*given)
        work = getattr(worker, method)
        step_of = {"roll_out": lambda a: a[0].step, "serve": lambda a: a[2], "update": lambda a: a[0]}
        def slow(*args):
            time.sleep(0.6 * (first <= step_of[method](args) < first + 4))
            return work(*args)
        setattr(worker, method, slow)
        return worker
    return slowed

roles.rollout_worker = delayed(roles.rollout_worker, "roll_out", 3)
roles.reward_worker = delayed(roles.reward_worker, "serve", 9)
roles.learner = delayed(delayed(roles.learner, "roll_out", 3), "update", 15)
sys.exit(main(sys.argv[1:]))
"""


def settings(steps, eval_every=0):
    return {"steps": steps, "eval_every": eval_every, "checkpoint_every": 100}


@pytest.mark.parametrize(
    "pace", ["cluster.address=none", pytest.param("rollout.max_staleness=1", marks=pytest.mark.slow)]
)
def test_the_sentence_names_the_stage_that_was_delayed(short_run, tmp_path, pace):
    small = ["steps=19", "groups_per_step=2", "eval_every=0", "checkpoint_every=100"]
    subprocess.run([sys.executable, "-c", DELAYING, *short_run, f"out={tmp_path}", *small, pace], check=True)
    room = {"rollout": "rollout.workers", "reward": "scoring.workers", "learner": "learner.workers"}
    for first, words in (
        (3, "rollout workers are .* rollout.workers"),
        (9, "reward workers are .* scoring.workers"),
        (15, "learner is .* learner.workers"),
    ):
        assert re.search(words, summarise(rows(tmp_path)[first - 1 : first + 3], settings(19), room).bottleneck)


def test_rates_are_counts_over_time_and_rare_stages_are_spread_over_their_interval():
    quick = {"time/step_s": 1, "time/learner_s": 1, "throughput/groups_per_s": 10, "workers/learner_0/busy": 1}
    slow = {"time/step_s": 9, "time/learner_s": 1, "time/eval_s": 8, "throughput/groups_per_s": 10 / 9}
    steps = [{"step": 1, **quick}, {"step": 2, **slow, "workers/learner_0/busy": 1 / 9}]
    status = summarise(steps, settings(102, 100), {})
    assert (status.figures["throughput/groups_per_s"], status.workers) == (2, {"learner 0": {"busy": 0.2}})
    assert (status.seconds_left, status.bottleneck[:14]) == (pytest.approx(108), "The learner is")
    assert "raise eval_every" in summarise(steps, settings(102, 2), {}).bottleneck


def test_the_figures_the_rollouts_and_tensorboard_tell_one_story(unbroken, capsys):
    figures, log = pd.DataFrame(rows(unbroken)).set_index("step"), pd.read_parquet(unbroken / "rollouts")
    sampled = log[~log.injected]
    tokens = sampled.boxes.map(lambda boxes: 6 * len(boxes) + 1 if len(boxes) else 4).groupby(sampled.step).sum()
    for kind, counts in {"rollouts": [32] * 24, "groups": [8] * 24, "answer_tokens": tokens.tolist()}.items():
        for who in ("throughput", "workers/learner_0"):
            assert (figures[f"{who}/{kind}_per_s"] * figures["time/step_s"]).tolist() == pytest.approx(counts)
    assert figures["reward_terms/dect"].tolist() == pytest.approx(sampled.groupby("step").reward.mean().tolist())
    assert figures.filter(like="routing/").sum(axis=1).tolist() == pytest.approx([1] * 24)

    events = EventAccumulator(str(unbroken / "tensorboard")).Reload()
    assert set(events.Tags()["scalars"]) == set(figures.columns)
    assert Image.open(io.BytesIO(events.Images("group/4_ranked")[0].encoded_image_string)).width > 200
    assert [point.step for point in events.Scalars("held_out/giou")] == [0, 10, 20, 24]
    assert b"the bottleneck" in events.Tensors("status")[0].tensor_proto.string_val[0]
    status = printed(capsys, "status", unbroken)
    assert (status["state"], status["step"], status["seconds_left"]) == ("finished", 24, 0)
    assert status["figures"]["throughput/groups_per_s"] == pytest.approx(160 / figures["time/step_s"][4:].sum())


def test_status_imports_nothing_heavy(unbroken):
    done = run("status", unbroken, env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"})
    assert "is finished" in done.stdout
    assert "the bottleneck" in done.stdout
    assert ".workers" not in done.stdout  # It ran without Ray.
    assert not re.search(r"\| +(torch|pyarrow|ray|scipy|tensorboard)$", done.stderr, re.MULTILINE)


def test_the_log_of_rollouts_keeps_the_newest_within_its_size_and_forgets_steps_that_are_taken_again(tmp_path):
    log = RolloutLog(tmp_path, 0, 50_000)
    for step in range(1, 41):
        log.write(pa.table({"step": [step], "content": [os.urandom(5000)]}))
        if step % 10 == 0:
            log.flush()
        assert sum(path.stat().st_size for path in tmp_path.iterdir()) <= 50_000
    kept = pd.read_parquet(tmp_path).step.tolist()
    assert kept == list(range(kept[0], 41))
    assert len(kept) >= 6
    RolloutLog(tmp_path, 30, 50_000)
    assert all(step <= 30 for path in tmp_path.iterdir() for step in pd.read_parquet(path).step)


@pytest.mark.skipif(not (find_spec("opencensus") and find_spec("wandb")), reason="needs the cluster and wandb extras")
def test_prometheus_wandb_and_status_follow_a_running_job(short_run, tmp_path, capsys):
    token = secrets.token_hex(32)
    environment = os.environ | {
        "WANDB_MODE": "offline",
        "RAY_metrics_report_interval_ms": "500",
        "RAY_AUTH_TOKEN": token,
    }
    with Running(*short_run, f"out={tmp_path}", "steps=2000", "monitor.wandb=tests", env=environment) as job:
        job.until_step(tmp_path, 2)
        assert printed(capsys, "status", tmp_path)["state"] == "running"
        (address,) = re.findall(r"Prometheus can scrape (http://127\.0\.0\.1:\d+/metrics)", job.said)
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        direct.addheaders = [("Authorization", f"Bearer {token}")]

        def scraped(name):
            return re.findall(
                rf"^ray_contour_rl_{name}{{(.*)}} (\S+)$", direct.open(address).read().decode(), re.MULTILINE
            )

        job.until(lambda: scraped("workers_groups_per_s") and scraped("throughput_rollouts_per_s"))
        ((_, rate),), ((labels, _),) = scraped("throughput_rollouts_per_s"), scraped("workers_groups_per_s")
        job.process.terminate()
        assert job.status() == 130
    assert pytest.approx(float(rate)) in [row["throughput/rollouts_per_s"] for row in rows(tmp_path)]
    assert 'worker="rollout_0"' in labels
    assert printed(capsys, "status", tmp_path)["state"] == "stopped"
    (record,) = tmp_path.glob("wandb/offline-*/*.wandb")
    assert json.dumps(rows(tmp_path)[0]["reward/mean"]).encode() in record.read_bytes()
    assert list(tmp_path.glob("wandb/offline-*/files/media/images/**/*.png"))
