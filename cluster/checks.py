"""Tests of the real placement: of log-probs before every run, and of much else under --check."""

from typing import Any

from contour_rl.cluster.learners import Learners
from contour_rl.cluster.pipeline import Pipeline
from contour_rl.cluster.run import Run
from contour_rl.data.errors import UserError
from contour_rl.data.records import Chunk
from contour_rl.monitor.terminal import say

PROBE_GROUPS = 4


def log_probs(run: Run, learners: Learners, pipeline: Pipeline) -> Any:
    """Each engine's against the learner's. Too large a gap is an error that names its cause. Gives some groups."""
    hosts, engine, temperature = pipeline.hosts, pipeline.plan.engine, pipeline.config.rollout.temperature
    probe = Chunk(0, 0, run.feed.sample(run.step + 1)[: min(PROBE_GROUPS, pipeline.plan.groups_per_chunk)])
    calls = [hosts.call(worker, "roll_out", probe, results=2) for worker in pipeline.rollout_workers]
    hosts.wait(calls, starting=True)
    gaps = [learners.first("check", *call.outputs, temperature, f"{call.worker.name} ({engine})") for call in calls]
    say(f"The {engine} engine's log-probs are {max(gaps):.1e} from the learner's.")
    return calls[0].outputs[0]


def everything(run: Run, learners: Learners, pipeline: Pipeline | None = None) -> None:
    """After the run's last step."""
    hosts, world = learners.hosts, len(learners.ranks)
    workers = list(dict.fromkeys([*learners.ranks, *(pipeline.rollout_workers if pipeline else ())]))
    _require(not run.summary["skipped_steps"], "steps", f"{run.step} were taken, with finite gradients")
    sums = learners.all("sum_of_ranks")
    _require(set(sums) == {world * (world + 1) // 2}, "collectives", f"all {world} ranks get the same, right sum")
    prints = hosts.results([hosts.call(worker, "fingerprint") for worker in workers])
    _require(len(set(prints)) == 1, "weight sync", f"all {len(workers)} workers hold the same weights, bit for bit")
    if pipeline:
        log_probs(run, learners, pipeline)

    state = learners.all("state_fingerprint")
    saved = run.folder.checkpoints.latest()
    learners.all("forget")
    if saved:
        learners.restore(saved.folder, saved.step)
    claim = f"weights and moments come back from {run.config.out} as they were saved"
    _require(learners.all("state_fingerprint") == state, "storage", claim)
    for worker, peak in zip(workers, hosts.results([hosts.call(w, "peak_memory") for w in workers]), strict=True):
        say(f"memory: {worker.name} peaked at {peak}")


def _require(passed: bool, name: str, claim: str) -> None:
    if not passed:
        raise UserError(f"the check of {name} failed: it is not so that {claim}")
    say(f"{name}: {claim}")
