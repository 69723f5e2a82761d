"""The KV cache, the streams that are decoded over it, and passes that go on from a prefix."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from support import mixed_samples, tiny
from transformers import AttentionInterface

from contour_rl.data.answers import MAX_BOXES, MAX_LENGTH, REFUSAL, decisions, from_boxes
from contour_rl.policy import decoder
from contour_rl.policy.checkpoint import load_policy
from contour_rl.policy.kv_cache import CachedModel
from contour_rl.policy.packing import Query
from contour_rl.policy.readout import read_out
from contour_rl.policy.streams import Streams
from contour_rl.policy.vlim import HiddenStates


def queries_of(vlim):
    samples = mixed_samples()
    with torch.no_grad():
        return list(map(Query, vlim.look([sample.photo for sample in samples]), [s.expression for s in samples]))


def tree_attention(module, query, key, value, _mask, *, tree, **_):
    attended, _ = tree(module.layer_idx, *(part[0].transpose(0, 1) for part in (query, key, value)))
    return attended[None], None


def use_stock_layers(vlim):
    """transformers' and peft's own forward passes, with only our attention registered."""
    AttentionInterface.register("tree", tree_attention)
    vlim.language.set_attn_implementation("tree")

    def transform(states, positions, attention, _lora):
        output = vlim.language.model(
            inputs_embeds=states[None], position_ids=positions[None], use_cache=False, tree=attention
        )
        return HiddenStates(final=output.last_hidden_state[0], blocks={}, keys_values=[])

    vlim.transform = transform


@pytest.mark.parametrize("layers", ["ours", "stock"])
@pytest.mark.parametrize("bucketed", [False, True])
@pytest.mark.parametrize("seed", range(3))
@torch.no_grad()
def test_streams_fed_runs_of_any_tokens_get_the_states_of_plain_rows(seed, bucketed, layers):
    """As text answers need: runs differ in length, streams end at any time, and ids are any of the vocabulary's."""
    vlim, plain, rng = tiny().vlim, tiny().vlim, np.random.default_rng(seed)
    prefix = vlim.prefill(queries_of(vlim))
    if layers == "stock":
        use_stock_layers(vlim)
    streams = Streams(prefix.packed, per_query=3, max_length=36, bucketed=bucketed)
    model = CachedModel(vlim, prefix, streams.capacity)
    live, fed, states = np.arange(21), [[] for _ in range(21)], [prefix.final]
    for _ in range(4):
        runs = [rng.integers(0, 250, rng.integers(1, 10)).tolist() for _ in live]
        states.append(model.feed(streams.extend(live, runs))[: sum(map(len, runs))])
        for stream, run in zip(live, runs, strict=True):
            fed[stream] += run
        live = np.sort(rng.choice(live, len(live) * 2 // 3, replace=False))

    states, embeddings = torch.cat(states), plain.embed(prefix.packed)
    for stream, ids in enumerate(fed):
        row = torch.cat([embeddings[prefix.packed.prompt(stream // 3)], plain.words(torch.tensor(ids))])
        expected = plain.language.model(inputs_embeds=row[None], use_cache=False).last_hidden_state[0, -len(ids) - 1 :]
        torch.testing.assert_close(states[streams.slots[stream]], expected, atol=5e-4, rtol=1e-4)


def test_bucketed_passes_take_few_shapes():
    vlim, rng = tiny().vlim, np.random.default_rng(0)
    with torch.no_grad():
        packed = vlim.prefill(queries_of(vlim)).packed
    shapes = {True: set(), False: set()}
    for _ in range(10):
        ends = rng.integers(5, 40, 56)
        for bucketed, seen in shapes.items():
            streams = Streams(packed, per_query=8, max_length=MAX_LENGTH, bucketed=bucketed)
            for number in range(ends.max()):
                live = np.flatnonzero(ends > number)
                inputs = streams.extend(live, [[0] * (1 + (number % 5 == 3))] * len(live))
                seen.add((len(inputs.ids), *inputs.visible.shape))
    assert len(shapes[True]) <= 20 < len(shapes[False]) / 10


@torch.no_grad()
def test_the_longest_answer_fits_the_cache_and_its_last_box_is_read():
    vlim = load_policy(f"random-tiny-{MAX_BOXES}", torch.device("cpu")).vlim
    queries = queries_of(vlim)[:2]
    found = decoder.sample(vlim, vlim.prefill(queries), np.random.default_rng(0).random((2, 2, MAX_LENGTH)), 1.0)
    for one in (one for group in found.groups for one in group):
        assert (len(one.answer), len(one.log_probs)) == (MAX_LENGTH, len(decisions(one.answer)))
    queries = [replace(q, answers=[one.answer for one in own]) for q, own in zip(queries, found.groups, strict=True)]
    kept, again = (read_out(vlim, reading).features for reading in (found.read(queries), vlim(queries)))
    torch.testing.assert_close(kept, again, atol=3e-4, rtol=1e-4)


@pytest.mark.parametrize("seed", range(6))
def test_answers_read_from_a_prefix_have_the_log_probs_states_and_gradients_of_one_pass(seed):
    """For any of the prefix's queries, in any order, some twice. With seed 0 all refuse, and no token is new."""
    policy, rng = tiny(), np.random.default_rng(seed)
    vlim, trained = policy.vlim, policy.branches()["vlim"]
    prompts = queries_of(vlim)

    def answers():
        return [from_boxes(rng.random((rng.integers(0, 9), 4))) if seed else REFUSAL for _ in range(4)]

    queries = [replace(prompts[index], answers=answers()) for index in rng.integers(0, len(prompts), 5)]
    readings = vlim.read_answers(vlim.prefill(prompts), queries, 0.7), vlim(queries, 0.7)
    found, expected = ((reading.log_probs, reading.final, reading.blocks) for reading in readings)
    torch.testing.assert_close(found, expected, atol=5e-4, rtol=1e-4)
    found, expected = (
        torch.cat([gradient.flatten() for gradient in torch.autograd.grad(reading.log_probs.sum(), trained)])
        for reading in readings
    )
    assert (found - expected).norm() < 1e-4 * expected.norm()
