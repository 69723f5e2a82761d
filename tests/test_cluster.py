"""Jobs on a two-node cluster, and the rows of the fault table in docs/clusters.md that need one."""

import json
from contextlib import closing
from importlib.util import find_spec

import pytest
from nodes import HEAD, OTHER, URL, Cluster
from running import Running, batches, rows
from support import needs_namespaces, run

pytestmark = [needs_namespaces, pytest.mark.skipif(not find_spec("aiohttp_cors"), reason="needs the cluster extra")]


@pytest.fixture
def cluster(tmp_path):
    with closing(Cluster(tmp_path.parent)) as cluster:
        cluster.start()
        cluster.join()
        yield cluster


def submit(cluster, *arguments, **options):
    """The status and the output."""
    with Running("submit", "--address", URL, *arguments, **cluster.client | options) as job:
        return job.status(), job.said


def test_a_job_trains_on_both_nodes_is_stopped_and_resumes_on_one_rank(cluster, short_run, unbroken, tmp_path):
    wrong = cluster.environment | {"RAY_AUTH_TOKEN": "0" * 64}
    status, said = submit(cluster, "tiny", f"out={tmp_path}/never", env=wrong)
    assert (status, "wants another token" in said) == (1, True)

    out, spread = (
        tmp_path / "it's a $run",
        ("learner.workers=2", "rollout.workers=2", "scoring.workers=2", "checkpoint_every=100"),
    )
    (tmp_path / "my reward.py").write_text("import os\ndef f(rollout):\n    return float(os.getenv('BONUS', 0))\n")
    (tmp_path / "env.yaml").write_text("env_vars:\n  BONUS: '7'\n")
    reward = "reward=dect + 1e-9 * my reward.py:f"
    status, said = submit(
        cluster, *short_run[1:], *spread, reward, "out=it's a $run", "--detach", "--runtime-env=env.yaml", cwd=tmp_path
    )
    (name,) = (line for line in said.splitlines() if line.startswith("raysubmit"))
    with Running("submit", "--address", URL, "--follow", name, **cluster.client) as job:
        job.until_step(out, 3)
        assert submit(cluster, "--stop", name)[0] == job.status() == 0
        for team in ("Learner rank", "Rollout worker", "Reward worker"):
            assert {line.split()[-1] for line in job.said.splitlines() if line.startswith(team)} == {
                f"{HEAD}.",
                f"{OTHER}.",
            }
        assert f"at step {len(rows(out))}. The same command resumes it." in job.said
    assert rows(out)[1]["grad_norm/head"] == pytest.approx(rows(unbroken)[1]["grad_norm/head"], rel=0.02)
    assert rows(out)[1]["reward_terms/f"] == 7
    run(*short_run, f"out={out}", reward, "cluster.address=none", cwd=tmp_path)
    assert batches(out) == batches(unbroken)

    status, said = submit(
        cluster, "sft", "tiny", short_run[2], f"out={tmp_path}/a", "cluster.gpus=2", "cluster.wait_seconds=1"
    )
    assert status == 1
    assert (
        "Waiting up to 1 s for resources: the plan is 2 learner ranks on 2 GPUs, and the cluster lacks 2 of its 2 GPUs"
        in said
    )


@pytest.mark.slow
def test_a_job_with_ranks_on_both_nodes_improves_the_model(cluster, tmp_path):
    status, said = submit(
        cluster,
        "tiny",
        f"out={tmp_path}",
        "steps=150",
        "expressions_per_image=2",
        "learner.workers=2",
        "rollout.workers=2",
    )
    assert status == 0
    assert {line.split()[-1] for line in said.splitlines() if line.startswith("Learner")} == {f"{HEAD}.", f"{OTHER}."}
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert summary["after"]["giou"] > summary["before"]["giou"]
    assert summary["after"]["boundary_iou"] > summary["before"]["boundary_iou"] + 1


@pytest.mark.slow
def test_sft_check_and_eval_run_as_jobs(cluster, scenes, tmp_path):
    status, said = submit(cluster, "sft", "tiny", "--check", f"data={scenes}", f"out={tmp_path}/a", "learner.workers=2")
    assert (status, "All checks passed." in said, OTHER in said) == (0, True, True)
    status, said = submit(
        cluster, "eval", "tiny", scenes, "--split", "train", "--workers", 2, "--out", tmp_path / "eval"
    )
    assert (status, OTHER in said) == (0, True)
    assert json.loads((tmp_path / "eval/metrics.json").read_text())["splits"]["train"]["samples"] == 480


@pytest.mark.slow
@pytest.mark.parametrize("harm", ["stop the node", "cut the link"])
def test_a_run_that_loses_a_node_goes_on_with_the_other(cluster, short_run, unbroken, tmp_path, harm):
    arguments = [*short_run, f"out={tmp_path}", "learner.workers=2"]
    with Running("submit", "--address", URL, *arguments, **cluster.client) as job:
        job.until_step(tmp_path, 6)
        cluster.other.stop() if harm == "stop the node" else cluster.other.run("ip link set lan down")
        assert job.status() == 0
        assert "Starting again from the last checkpoint" in job.said
    assert batches(tmp_path) == batches(unbroken)


@pytest.mark.slow
def test_a_run_that_loses_the_head_stops_with_the_cause_and_resumes_elsewhere(cluster, short_run, unbroken, tmp_path):
    with Running("submit", "--address", URL, *short_run[1:], f"out={tmp_path}", **cluster.client) as job:
        job.until_step(tmp_path, 6)
        cluster.head.stop()
        assert job.status() == 1
        assert "Traceback" not in job.said
        assert URL in job.said.splitlines()[-1]
    assert "Resuming" in run(*short_run, f"out={tmp_path}", "cluster.address=none").stderr
    assert batches(tmp_path) == batches(unbroken)


@pytest.mark.slow
def test_a_run_attaches_by_address_and_waits_for_a_node_that_comes_late(short_run, unbroken, tmp_path):
    with closing(Cluster(tmp_path.parent, head_has_code=True)) as cluster:
        cluster.start()
        arguments = [
            *short_run,
            f"out={tmp_path}",
            "steps=3",
            "rollout.max_staleness=1",
            f"cluster.address={HEAD}:6379",
        ]
        with Running(
            *arguments, prefix=cluster.head.inside, env=cluster.environment | {"RAY_TMPDIR": "/mnt", "HOME": "/mnt"}
        ) as job:
            job.until(lambda: "lacks 1 of its 3 CPUs" in job.said)
            cluster.join()
            assert job.status() == 0
    assert batches(tmp_path) == batches(unbroken)[:3]
