"""Checks that need a CUDA device. test_gpu.py runs this file once on the simulated one, and once on a real one.

python tests/gpu_checks.py simulated|real FAILURES.json
"""

import json
import logging
import sys
import time
import traceback
from contextlib import contextmanager
from logging.handlers import BufferingHandler
from pathlib import Path

import numpy as np
import pytest
import torch
from support import mixed_samples, rollout_worker, scored, shaken_tiny

from contour_rl.data import stopwatch
from contour_rl.data.answers import REFUSAL
from contour_rl.data.errors import UserError
from contour_rl.data.generate import scene_samples
from contour_rl.data.records import Chunk
from contour_rl.data.tally import Tally
from contour_rl.learner.config import GrpoConfig, LearnerConfig
from contour_rl.learner.grpo import Grpo
from contour_rl.learner.memory import default_budget
from contour_rl.policy.acceleration import accelerate
from contour_rl.policy.checkpoint import load_policy
from contour_rl.policy.graphs import CudaGraphs
from contour_rl.policy.inference import answer
from contour_rl.policy.packing import Query
from contour_rl.policy.sync import flatten_weights
from contour_rl.reward.config import ScoringConfig
from contour_rl.reward.worker import RewardWorker

GPU = torch.device("cuda", 0)
SAMPLES = mixed_samples()
CHECKS = {}


def check(function):
    CHECKS[function.__name__] = function
    return function


def on_gpu(model="tiny", dtype=torch.float32, *, graphs=True):
    policy = load_policy(model, GPU, dtype)
    policy.add_adapter()
    accelerate(policy, cuda_graphs=graphs, compile=False)
    return policy


def rank_of(policy, **settings):
    from contour_rl.cluster.colocated import ColocatedMember
    from contour_rl.learner.engine import join

    join(0, 1, "", GPU)
    grpo = Grpo(policy, GrpoConfig(), 0.7, 0.05, seed=0, rule=lambda group: np.linspace(-1, 2, len(group.rewards)))
    config = LearnerConfig(warmup_steps=0, vlim_rate=1e-3, max_grad_norm=1e9, **settings)
    return ColocatedMember(grpo, config, 10, rollout_worker(policy=policy))


def rolled_out(rank, step=1, samples=SAMPLES):
    rank.load(step - 1)
    groups, views = rank.roll_out(Chunk(step, 0, samples))
    return [(groups, views, RewardWorker(ScoringConfig(), "vertex").score(groups))]


def sampled(worker, samples=SAMPLES):
    rollouts = [rollout for group in worker.roll_out(Chunk(0, 0, samples))[0] for rollout in group.rollouts]
    return [rollout.answer for rollout in rollouts], np.concatenate([rollout.log_probs for rollout in rollouts])


def assert_same_samples(found, expected):
    assert found[0] == expected[0]
    np.testing.assert_allclose(found[1], expected[1], atol=2e-3)


def first_moments(rank):
    return torch.cat([one.flatten() for name, one in rank.engine.state().items() if name.startswith("exp_avg/")]).cpu()


@contextmanager
def warnings():
    handler, said = BufferingHandler(1000), []
    logging.getLogger("contour_rl").addHandler(handler)
    try:
        yield said
    finally:
        logging.getLogger("contour_rl").removeHandler(handler)
        said += [record.getMessage() for record in handler.buffer]


@contextmanager
def python_passes(policy):
    """Counts the decoding passes that Python runs. A replay runs none."""
    passes = []
    transform = policy.vlim.transform

    def counted(states, positions, attention, *args, **kwargs):
        passes.extend([1] * (attention.slots is not None))
        return transform(states, positions, attention, *args, **kwargs)

    policy.vlim.transform = counted
    try:
        yield passes
    finally:
        del policy.vlim.transform


@contextmanager
def memory_limit(extra_bytes):
    torch.cuda.empty_cache()
    total = torch.cuda.get_device_properties(GPU).total_memory
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + extra_bytes) / total, GPU)
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0, GPU)


def peak_bytes(work):
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    work()
    return torch.cuda.max_memory_allocated() - before


@check
def replayed_decoding_gives_what_the_cpu_gives_on_new_inputs():
    graphed = rollout_worker(policy=on_gpu())
    sampled(graphed, SAMPLES[::-1])
    with python_passes(graphed.policy) as passes, warnings() as said:
        assert_same_samples(sampled(graphed), sampled(rollout_worker()))
        passes.clear()
        sampled(graphed)
    assert not passes
    assert not said


@check
def replayed_decoding_sees_weights_from_a_sync():
    graphed, learner = rollout_worker(policy=on_gpu()), shaken_tiny("lora_", 0.02)
    before = sampled(graphed)
    graphed.load(1, flatten_weights(learner))
    after = sampled(graphed)
    assert after[0] != before[0]
    assert_same_samples(after, sampled(rollout_worker(policy=learner)))


@check
def replayed_decoding_sees_weights_from_the_optimiser_even_if_they_moved_since_the_capture():
    policy = on_gpu()
    before = sampled(rollout_worker(policy=policy))
    rank, eager = rank_of(policy), rollout_worker(policy=on_gpu(graphs=False))
    rank.update(1, rolled_out(rank))
    eager.load(1, rank.weights())
    after = sampled(rank)
    assert after[0] != before[0]
    assert_same_samples(after, sampled(eager))


@check
def replayed_decoding_survives_a_cache_that_grows():
    graphed, eager = rollout_worker(policy=on_gpu()), rollout_worker(policy=on_gpu(graphs=False))
    many = [sample for number in range(2) for sample in scene_samples("val", number, seed=99)]
    for samples in (SAMPLES[:1], many, SAMPLES[:1]):
        assert_same_samples(sampled(graphed, samples), sampled(eager, samples))


@check
def in_bf16_the_replayed_log_probs_are_the_learners():
    rank = rank_of(on_gpu(dtype=torch.bfloat16))
    with warnings() as said:
        for step in (1, 2):
            means = rank.update(step, rolled_out(rank, step)).means()
            assert means["tokens/ratio"] == pytest.approx(1, abs=0.02)
            assert means["actions/ratio"] == pytest.approx(1, abs=0.02)
            assert min(means["grad_norm/vlim"], means["grad_norm/head"]) > 0
    assert not said


@check
def the_gradient_is_the_cpus():
    cpu = load_policy("tiny", torch.device("cpu"))
    rank = rank_of(on_gpu())
    grpo = Grpo(cpu, GrpoConfig(), 0.7, 0.05, seed=0, rule=lambda group: np.linspace(-1, 2, len(group.rewards)))

    sum(grpo.losses(grpo.prepare(1, scored(rollout_worker(), SAMPLES), Tally()), Tally())).backward()
    rank.update(1, rolled_out(rank))
    state = rank.engine.state()
    for part in ("lora_", "projector", "contour"):
        names = [name for name, weight in cpu.tuned().items() if part in name and weight.grad is not None]
        found = torch.cat([10 * state[f"exp_avg/{name}"].flatten().cpu() for name in names])
        expected = torch.cat([cpu.tuned()[name].grad.flatten() for name in names])
        assert (found - expected).norm() < 0.05 * expected.norm(), part  # A GPU's convolutions are in TF32.


@check
def answers_that_all_refuse_need_no_pass():
    vlim = on_gpu().vlim
    queries = [Query(*vlim.look([SAMPLES[0].photo]), "a star", [REFUSAL])]
    found, expected = vlim.read_answers(vlim.prefill(queries), queries, 1.0), vlim(queries)
    torch.testing.assert_close(found.log_probs.cpu(), expected.log_probs.cpu())


@check
def a_prediction_under_inference_mode_leaves_the_graphs_usable_outside_it():
    policy = on_gpu()
    queries = [Query(*policy.vlim.look([SAMPLES[0].photo]), SAMPLES[0].expression)]
    with torch.inference_mode():
        (first,) = answer(policy, queries)
    assert len(first.boxes)
    np.testing.assert_array_equal(answer(policy, queries)[0].boxes, first.boxes)


@check
def a_graph_that_differs_is_reported_and_never_used():
    graphs, values = CudaGraphs(GPU, torch.float32), torch.ones(4, device=GPU)
    with warnings() as said:
        for scale in (1, 2):
            found = graphs.call(lambda x: x * (2 if torch.cuda.is_current_stream_capturing() else 3), values * scale)
            assert found.tolist() == [3 * scale] * 4
    assert said == [
        "Going on without CUDA graphs, because one failed its check: its results differ from the eager ones by 33.33%"
    ]


@check
def a_micro_batch_that_runs_out_of_memory_is_halved_and_the_gradient_stays():
    roomy, tight = (rank_of(on_gpu(graphs=False), tokens_per_micro_batch=10_000) for _ in range(2))
    batch = scored(rollout_worker(), SAMPLES * 2)
    need = peak_bytes(lambda: roomy.update(1, batch))
    with memory_limit(need // 2), warnings() as said:
        tight.update(1, batch)
    assert tight.budget < roomy.last_tokens * 0.6
    assert "ran out of memory. Going on with micro-batches of" in said[0]
    found, expected = first_moments(tight), first_moments(roomy)
    assert (found - expected).norm() < 1e-2 * expected.norm()


@check
def rollouts_that_run_out_of_memory_drop_their_prefix_and_then_go_in_parts():
    roomy, tight = (rank_of(on_gpu(graphs=False), tokens_per_micro_batch=10_000) for _ in range(2))
    need = peak_bytes(lambda: sampled(roomy, SAMPLES * 2))
    with memory_limit(need * 2 // 3), warnings() as said:
        ((groups, _, _),) = rolled_out(tight, samples=SAMPLES * 2)
    assert "micro-batches" in said[0]
    assert "groups at a time" in said[1]
    ((expected, _, _),) = rolled_out(roomy, samples=SAMPLES * 2)
    assert [[r.answer for r in g.rollouts] for g in groups] == [[r.answer for r in g.rollouts] for g in expected]


@check
def one_expression_that_does_not_fit_is_an_error_that_says_what_to_do():
    rank, batch = rank_of(on_gpu(graphs=False)), scored(rollout_worker(), SAMPLES)
    with memory_limit(2**19), pytest.raises(UserError, match=r"single expression.*activation_checkpointing"):
        rank.update(1, batch)


@check
def the_budget_follows_the_model_the_free_memory_and_checkpointing():
    with memory_limit(2**29):
        usual = rank_of(policy := on_gpu()).budget
        assert rank_of(on_gpu(dtype=torch.bfloat16)).budget > 1.1 * usual
        assert rank_of(on_gpu(), activation_checkpointing=True).budget > 1.5 * usual
    with memory_limit(2**28):
        assert default_budget(policy) == pytest.approx(usual / 2, rel=0.25)


@check
def laps_add_up_to_the_time_that_passed():

    stopwatch.restart()
    time.sleep(0.05)
    stopwatch.lap("long")
    stopwatch.lap("short")
    laps = stopwatch.restart()
    assert laps["short"] < laps["long"] >= 0.04


@check
def a_capture_that_fails_is_reported_and_decoding_goes_on():
    """It comes last, since a real GPU may keep traces of a failed capture."""
    worker = rollout_worker(policy=on_gpu())
    worker.policy.vlim.language.model.rotary_emb.register_forward_pre_hook(lambda _, args: args[1].tolist() and None)
    with warnings() as said:
        assert_same_samples(sampled(worker), sampled(rollout_worker()))
    assert len(said) == 1
    assert said[0].startswith("Going on without CUDA graphs")


if __name__ == "__main__":
    if sys.argv[1] == "simulated":
        import simulation

        simulation.install()
    failures = {}
    for name, function in CHECKS.items():
        try:
            function()
        except (Exception, pytest.fail.Exception):
            failures[name] = traceback.format_exc()
    Path(sys.argv[2]).write_text(json.dumps(failures))
