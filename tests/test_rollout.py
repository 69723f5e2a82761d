"""Both engines, behind the one worker."""

from dataclasses import replace

import numpy as np
import plain
import pytest
import torch
from support import loss_of, mixed_samples, needs_vllm, rollout_worker, scored, shaken, shaken_tiny, tiny, with_weights

from contour_rl.data.answers import REFUSAL
from contour_rl.data.errors import UserError
from contour_rl.data.generate import scene_samples
from contour_rl.data.records import Chunk
from contour_rl.data.tally import Tally
from contour_rl.learner.agreement import check_agreement
from contour_rl.learner.config import GrpoConfig
from contour_rl.learner.grpo import Grpo
from contour_rl.policy.checkpoint import load_policy
from contour_rl.policy.model import is_base
from contour_rl.policy.sync import flatten_weights
from contour_rl.rollout.engines import TorchEngine

CHUNK = Chunk(1, 0, mixed_samples())


@pytest.fixture(scope="module", params=["torch", pytest.param("vllm", marks=needs_vllm)])
def started(request, tmp_path_factory):
    return rollout_worker(request.param, tmp_path_factory.mktemp("engine"))


@pytest.fixture
def worker(started):
    """vLLM is slow to start, so tests share a worker and each gets it as new."""
    config = started.config
    started.load(0, flatten_weights(tiny()))
    yield started
    started.config = started.engine.config = config


def answers_of(groups):
    return [[rollout.answer for rollout in group.rollouts] for group in groups]


def engine_log_probs(groups):
    return np.concatenate([rollout.engine_log_probs for group in groups for rollout in group.rollouts])


def learner_figures(policy, batch, temperature=0.7):
    grpo, tally = Grpo(policy, GrpoConfig(clip=0.01), temperature, 0.05, seed=0), Tally()
    loss_of(grpo, grpo.prepare(1, batch, tally), tally)
    return tally.means()


def assert_on_policy(figures):
    for name in ("tokens/ratio", "tokens/importance", "actions/ratio"):
        assert figures[name] == pytest.approx(1, abs=1e-4), name
    assert figures["tokens/clip_rate"] == figures["actions/clip_rate"] == 0  # So every ratio is within 1% of 1.
    assert figures["rollout/engine_mismatch"] < 1e-4


@pytest.mark.parametrize("temperature", [0.4, 0.7, 1.3])
def test_ratio_and_importance_weight_are_one_before_an_update(worker, temperature):
    worker.config = worker.engine.config = worker.config.model_copy(update={"temperature": temperature})
    assert_on_policy(learner_figures(tiny(), scored(worker, CHUNK.samples), temperature))


def test_sampled_symbols_have_stock_transformers_log_probs_over_mixed_photo_sizes(worker):
    groups, _ = worker.roll_out(CHUNK)
    vlim = tiny().vlim
    for group in groups:
        for rollout in group.rollouts[:3]:
            with torch.no_grad():
                expected, _ = plain.language_pass(vlim, group.sample, rollout.answer, 0.7)
            np.testing.assert_allclose(rollout.engine_log_probs, list(expected.values()), atol=5e-4)
            np.testing.assert_allclose(rollout.log_probs, list(expected.values()), atol=5e-4)


@pytest.mark.parametrize("part", ["lora_", "projector", "contour"])
def test_each_part_of_a_weight_sync_arrives(worker, part):
    def outputs(groups):
        return np.concatenate([g.contours.calm for g in groups]) if part == "contour" else engine_log_probs(groups)

    before, _ = worker.roll_out(CHUNK)
    learner = shaken_tiny(part, 0.01)
    worker.load(1, flatten_weights(learner))
    batch = scored(worker, CHUNK.samples)
    old, new = outputs(before), outputs(batch[0][0])
    assert old.shape != new.shape or np.abs(old - new).max() > 0.005
    assert {group.version for group in batch[0][0]} == {1}
    assert_on_policy(learner_figures(learner, batch))


def test_weights_whose_names_do_not_match_are_refused(worker):
    learner = tiny()
    learner.vlim.adapter = learner.vlim.projector
    del learner.vlim.projector
    with pytest.raises(ValueError, match="don't match"):
        worker.load(1, flatten_weights(learner))


def test_no_cache_outlives_a_weight_update(worker):
    """Only LoRA changes, so the prompts' embeddings stay the same, and a stale prefix would be a hit."""
    worker.roll_out(CHUNK)
    cold = shaken_tiny("lora_", 0.03)
    worker.load(1, flatten_weights(cold))
    assert check_agreement(cold, *worker.roll_out(CHUNK), 0.7, "the worker") < 1e-4


def test_the_base_does_not_drift_in_100_syncs(worker):
    before, _ = worker.roll_out(CHUNK)
    original, learner = tiny(), tiny()
    for version in range(100):
        worker.load(version, flatten_weights(with_weights(learner, shaken(original.tuned(), "lora_", 0.1, version))))
        if version % 25 == 0:
            worker.roll_out(replace(CHUNK, samples=CHUNK.samples[:1]))
    expected = dict(original.named_parameters())
    assert all(torch.equal(p, expected[name]) for name, p in worker.policy.named_parameters() if is_base(name))
    worker.load(100, flatten_weights(original))
    after, _ = worker.roll_out(CHUNK)
    assert answers_of(after) == answers_of(before)
    np.testing.assert_allclose(engine_log_probs(after), engine_log_probs(before), atol=1e-4)


def test_draws_depend_on_the_slot_and_not_on_how_the_work_is_cut(worker):
    whole, _ = worker.roll_out(CHUNK)
    alone = [worker.roll_out(Chunk(1, slot, [sample]))[0][0] for slot, sample in enumerate(CHUNK.samples)]
    assert answers_of(alone) == answers_of(whole)
    for one, packed in zip(alone, whole, strict=True):
        for index, count in enumerate(one.contours.vertex_counts):
            np.testing.assert_allclose(
                one.contours.sampled[index, :count], packed.contours.sampled[index, :count], atol=1e-4
            )


def test_contours_are_the_same_when_memory_bounds_split_them(monkeypatch):
    whole, _ = rollout_worker().roll_out(CHUNK)
    monkeypatch.setattr("contour_rl.policy.readout.RINGS_AT_ONCE", 10)
    monkeypatch.setattr("contour_rl.policy.pixels.PIXELS_AT_ONCE", 1)
    for one, split in zip(whole, rollout_worker().roll_out(CHUNK)[0], strict=True):
        real = np.arange(one.contours.calm.shape[1]) < one.contours.vertex_counts[:, None]
        np.testing.assert_allclose(one.contours.sampled[real], split.contours.sampled[real], atol=1e-4)


def test_draws_are_distinct_between_slots_steps_and_rollouts(worker):
    sample = next(sample for sample in CHUNK.samples if sample.targets)
    groups = [group for step in (1, 2) for group in worker.roll_out(Chunk(step, 0, [sample] * 3))[0]]
    assert len({tuple(own) for own in answers_of(groups)}) == 6
    assert all(len(set(own)) > 1 for own in answers_of(groups))
    shifts = np.concatenate([(group.contours.sampled - group.contours.calm)[:, :32] for group in groups])
    likeness = np.corrcoef(shifts.reshape(len(shifts), -1))
    assert np.triu(likeness, 1).max() < 0.9


def test_a_refusal_is_injected_only_where_there_is_no_target_and_nothing_refused(worker):
    samples = [sample for number in range(5) for sample in scene_samples("val", number, seed=99)]
    mislabelled = [replace(sample, targets=()) for sample in samples]
    assert not any(r.injected for g in worker.roll_out(Chunk(1, 0, samples))[0] if g.sample.targets for r in g.rollouts)
    groups, _ = worker.roll_out(Chunk(1, 0, mislabelled))
    injected = [sum(rollout.injected for rollout in group.rollouts) for group in groups]
    assert set(injected) == {0, 1}
    for count, own in zip(injected, answers_of(groups), strict=True):
        assert own.count(REFUSAL) == 1 if count else REFUSAL in own


def test_a_mismatch_is_reported_with_its_cause(worker):
    def check():
        check_agreement(tiny(), *worker.roll_out(CHUNK), 0.7, "the worker")

    check()
    worker.engine.config = worker.config.model_copy(update={"temperature": 1.0})
    with pytest.raises(UserError, match="leaves the temperature out"):
        check()
    worker.engine.config = worker.config
    worker.load(1, flatten_weights(shaken_tiny("lora_", 0.05)))
    with pytest.raises(UserError, match="its weights are not the learner's"):
        check()
    if not isinstance(worker.engine, TorchEngine):  # Only vLLM keeps an adapter of its own, which can go stale.
        with_weights(worker.policy, tiny().tuned())
        with pytest.raises(UserError, match="another adapter"):
            check()


def test_forced_boxes_are_all_that_either_engine_gives(started, tmp_path):
    """It must come last, as a second vLLM in this process ends the shared one."""
    engine = "torch" if isinstance(started.engine, TorchEngine) else "vllm"
    policy = load_policy("random-tiny-3", torch.device("cpu"))
    policy.add_adapter()
    groups, _ = rollout_worker(engine, tmp_path, policy).roll_out(Chunk(1, 0, CHUNK.samples[:1]))
    assert {len(answer) for answer in answers_of(groups)[0]} == {19}
    np.testing.assert_allclose(
        engine_log_probs(groups), np.concatenate([r.log_probs for r in groups[0].rollouts]), atol=1e-4
    )
