"""The flat buffer in which weights travel."""

import pickle

import numpy as np
import pytest
import torch
from support import mixed_samples, rollout_worker, shaken, tiny, with_weights

from contour_rl.data.records import Chunk
from contour_rl.policy.sync import WeightShards, flatten_weights


@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize(("dtype", "share"), [(torch.float32, 1), (torch.bfloat16, 0.55)])
def test_a_worker_computes_exactly_what_the_learner_would_though_bf16_halves_the_buffer(dtype, share, count):
    learner, worker, chunk = tiny(dtype), rollout_worker(policy=tiny(dtype)), Chunk(1, 0, mixed_samples())
    with_weights(learner, shaken(learner.tuned(), scale=0.003))
    shards = list(map(WeightShards(learner, count).flatten, range(count)))
    for flat in shards:
        assert flat.buffer.nbytes <= 1.01 * share / count * sum(weight.nbytes for weight in learner.tuned().values())
        flat.buffer.flags.writeable = False  # As it is in Ray's object store.
    worker.load(1, *shards)
    expected, _ = rollout_worker(policy=learner).roll_out(chunk)
    for group, twin in zip(worker.roll_out(chunk)[0], expected, strict=True):
        np.testing.assert_array_equal(group.contours.actions, twin.contours.actions)
        for rollout, other in zip(group.rollouts, twin.rollouts, strict=True):
            np.testing.assert_array_equal(rollout.log_probs, other.log_probs)


def test_the_buffer_is_a_snapshot_that_pickles_without_a_copy():
    policy, buffers = tiny(), []
    flat = flatten_weights(policy)
    before = flat.buffer.copy()
    with_weights(policy, shaken(policy.tuned()))
    np.testing.assert_array_equal(flat.buffer, before)
    assert len(pickle.dumps(flat, protocol=5, buffer_callback=buffers.append)) < 1000
    assert [buffer.raw().nbytes for buffer in buffers] == [before.nbytes]


def test_shards_that_are_missing_or_out_of_order_are_refused():
    first, second = map(WeightShards(tiny(), 2).flatten, range(2))
    for shards in ([first], [second, first]):
        with pytest.raises(ValueError, match="don't match"):
            rollout_worker().load(1, *shards)
