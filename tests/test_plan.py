"""Placement. GPUs here are numbers that Ray is told of, so this shows who is given which, and no more."""

import itertools
import subprocess
import sys

import pytest
from support import needs_vllm

from contour_rl.cluster.config import SftRun, TrainRun
from contour_rl.cluster.connect import allocated_bytes, allocated_cores
from contour_rl.cluster.plan import plan_eval, plan_sft, plan_train
from contour_rl.scripts.configs import load_config


def plan(gpus, *overrides):
    return plan_train(load_config(TrainRun, "tiny", ["expressions_per_image=1", *overrides]), gpus)


@pytest.mark.parametrize(
    ("gpus", "overrides", "expected"),
    [
        (0, "", (0, [0], [0], 0, 16)),
        (1, "", (1, [0], [0], 0, 16)),
        (2, "", (2, [0], [1], 1, 16)),
        (3, "", (3, [0, 1], [2], 1, 8)),
        (8, "", (8, [0, 1, 2, 3], [4, 5, 6, 7], 1, 4)),
        (8, "expressions_per_image=8", (4, [0, 1], [2, 3], 1, 8)),
        (2, "cluster.share_gpus=true", (2, [0, 1], [0, 1], 0, 8)),
        (2, "learner.workers=2", (2, [0, 1], [0, 1], 0, 8)),
        (4, "rollout.workers=3 rollout.max_staleness=0", (4, [0], [1, 2, 3], 0, 5)),
        (1, "rollout.workers=2", (1, [0], [0, 0], 0, 8)),
        (1, "learner.workers=2", (2, [0, 1], [0], 0, 8)),
        (0, "rollout.max_staleness=2", (0, [0], [1], 2, 16)),
    ],
)
def test_the_plan_follows_from_the_gpus(gpus, overrides, expected):
    made = plan(gpus, *overrides.split())
    assert (made.gpus, list(made.learners), list(made.rollouts), made.staleness, made.groups_per_chunk) == expected


def test_the_weights_exist_once_wherever_both_sides_share_a_gpu_or_a_process():
    cases = [(1,), (2, "cluster.share_gpus=true"), (0, "cluster.address=none"), (0,), (2,), (1, "rollout.workers=2")]
    assert [plan(*case).ranks_roll_out for case in cases] == [True] * 3 + [False] * 3


def test_every_rank_has_a_gpu_of_its_own_and_every_worker_a_chunk():
    for gpus, ranks, workers, share in itertools.product(
        range(1, 40, 3), ["", 1, 3], ["", 1, 5], ["", "true", "false"]
    ):
        made = plan(gpus, f"learner.workers={ranks}", f"rollout.workers={workers}", f"cluster.share_gpus={share}")
        assert len(set(made.learners)) == len(made.learners)
        assert {*made.learners, *made.rollouts} == set(range(made.gpus))
        assert 16 / made.groups_per_chunk >= max(len(made.learners), len(made.rollouts))
        assert made.gpus <= gpus or ranks or workers or share == "false"


def test_supervised_stages_and_evaluation_take_every_gpu():
    assert [len(plan_sft(SftRun(model="tiny"), gpus).learners) for gpus in (0, 1, 8, 64)] == [1, 1, 8, 12]
    assert [plan_eval(*case).evaluators for case in ((None, 0), (None, 2), (3, 2), (2, 0))] == [
        [0],
        [0, 1],
        [0, 1, 0],
        [0, 1],
    ]


@needs_vllm
def test_vllm_is_the_default_only_where_rollouts_have_their_own_gpu():
    assert [plan(gpus).engine for gpus in (0, 1, 2)] == ["torch", "torch", "vllm"]
    assert plan(2, "precision=fp32").engine == "torch"


@needs_vllm
def test_vllm_is_not_the_default_without_a_c_compiler(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CC", raising=False)
    assert plan(2).engine == "torch"


def test_slurms_allocation_is_respected(monkeypatch):
    monkeypatch.setenv("SLURM_CPUS_PER_TASK", "1")
    monkeypatch.setenv("SLURM_MEM_PER_CPU", "500")
    assert (allocated_cores(), allocated_bytes()) == (1, 500 * 2**20)


SEATING = """
import functools, os, time, types
from contour_rl.cluster.offline import keep_local
keep_local()
import ray
from contour_rl.cluster import loops
from contour_rl.cluster.config import ClusterConfig, SftRun
from contour_rl.cluster.hosts import Lost, start_hosts
from contour_rl.cluster.plan import Plan, plan_sft
from contour_rl.data.errors import UserError

ray.init = functools.partial(ray.init, num_gpus=2)
with start_hosts(ClusterConfig()) as hosts:
    with hosts.reserve(Plan(2, learners=[0, 1])):
        workers = [hosts.spawn("a", seat, gpu=gpu) for seat, gpu in ((0, True), (1, True), (0, True), (1, False))]
        hosts.wait([hosts.build(w, lambda: types.SimpleNamespace(get=os.getenv)) for w in workers])
        print(*hosts.results([hosts.call(one, "get", "CUDA_VISIBLE_DEVICES") for one in workers]), sep="|")
    try:
        hosts.reserve(Plan(3, learners=[0, 1, 2])).__enter__()
    except UserError as error:
        print(error)

plans = []
def attempt(hosts, plan):
    plans.append(plan.gpus)
    if len(plans) == 1:  # Another job takes a GPU as soon as it is let go.
        hosts.other = ray.util.placement_group([{"GPU": 1}])
        raise Lost("a rank died")

run = types.SimpleNamespace(config=SftRun(model="tiny"), summary={}, note_failure=lambda _: time.sleep(2))
loops._persevere(run, functools.partial(plan_sft, run.config), attempt)
print(plans)
"""


def test_who_sees_which_gpu_and_what_happens_when_there_are_too_few(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5,7")
    done = subprocess.run([sys.executable, "-c", SEATING], capture_output=True, text=True, timeout=200)
    assert done.returncode == 0, done.stderr
    seen, refusal, plans = done.stdout.splitlines()[-3:]
    assert plans == "[2, 1]"
    assert seen in ("5|7|5|", "7|5|7|")
    assert "of its 3 GPUs" in refusal
