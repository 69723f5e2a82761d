"""The real DeepSpeed engine against plain PyTorch, on one rank and on two."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.distributed as dist
from support import as_batch, loss_of, mixed_samples, needs_spacy, rollout_worker, scored, tiny, tiny_ssvg

from contour_rl.data.records import Chunk
from contour_rl.data.sample import photo_runs
from contour_rl.data.tally import Tally
from contour_rl.learner import engine
from contour_rl.learner.batching import micro_batches
from contour_rl.learner.config import GrpoConfig, LearnerConfig
from contour_rl.learner.engine import join
from contour_rl.learner.grpo import Grpo
from contour_rl.learner.worker import Learner
from contour_rl.sft.config import SftConfig
from contour_rl.sft.objective import Supervised
from contour_rl.sft.ssvg import Ssvg

MAX_NORM = 0.05
CASES = ["stage 1", "stage 2", "stage 3", "one photo has a signal", "one rank has no contours", "no signal"]
CASES += [] if needs_spacy.args[0] else ["ssvg"]
BUCKETS = ["smaller than both branches", "between them"]


def config_of(budget=1, **settings):
    settings = {"vlim_rate": 1e-4, "head_rate": 3e-4, "warmup_steps": 0, "max_grad_norm": MAX_NORM} | settings
    return LearnerConfig(tokens_per_micro_batch=budget, **settings)


def objective_of(case):
    if case == "ssvg":
        return Ssvg(tiny_ssvg(), SftConfig(dropout=0), 2, 0)
    if case in ("stage 1", "stage 2"):
        stage = int(case[-1])
        return Supervised(tiny(), SftConfig(tune=("all", "adapter")[stage - 1], dropout=0, region_grid=16), stage, 0)
    return Grpo(tiny(), GrpoConfig(), 0.7, 0.05, seed=0)


def batch_of(case):
    """A chunk for each photo."""
    samples = mixed_samples()
    if case in ("stage 1", "stage 2", "ssvg"):
        return [Chunk(1, run[0], [samples[slot] for slot in run]) for run in photo_runs(samples)]
    if case == "one rank has no contours":
        samples = [samples[0], replace(samples[2], targets=())]
    ((groups, views, scores),) = scored(rollout_worker(rollouts_per_group=4), samples)
    keep = {"one photo has a signal": 1, "no signal": 0}.get(case, len(scores))
    scores[keep:] = [replace(score, rewards=0 * score.rewards, gains=0 * score.gains) for score in scores[keep:]]
    return [tuple([own[slot] for slot in run] for own in (groups, views, scores)) for run in photo_runs(samples)]


def share_of(case):
    return batch_of(case)[dist.get_rank() :: dist.get_world_size()]


def deepspeed_step(case, budget):
    learner = Learner(objective_of(case), config_of(budget), steps=10)
    return learner.update(1, share_of(case)).means(), {k: v.clone() for k, v in learner.engine.state().items()}


def assert_matches_plain_pytorch(case, figures, state):
    """After one step, Adam's first moment is a tenth of the clipped gradient."""
    objective = objective_of(case)
    names = {id(parameter): name for name, parameter in objective.policy.named_parameters()}
    for parameter in objective.policy.parameters():
        parameter.requires_grad_().grad = torch.zeros_like(parameter)
    if items := objective.prepare(1, batch_of(case), Tally()):
        loss_of(objective, items, Tally()).backward()
    assert bool(items) == (case != "no signal")
    for branch, parameters in objective.branches().items():
        norm = torch.nn.utils.clip_grad_norm_(parameters, MAX_NORM)
        torch.optim.AdamW(parameters, config_of().rates(1, 10)[branch], (0.9, 0.95), weight_decay=0).step()
        found, weights = (
            torch.cat([state[f"{k}/{names[id(p)]}"].flatten() for p in parameters]) for k in ("exp_avg", "weight")
        )
        expected = torch.cat([parameter.grad.flatten() for parameter in parameters])
        tolerance = 2e-2 if case == "stage 2" else 1e-3  # The router's entropy is taken within a micro-batch.
        assert figures[f"grad_norm/{branch}"] == pytest.approx(norm.item(), rel=tolerance)
        assert (10 * found - expected).norm() <= tolerance * expected.norm()
        assert (weights - torch.cat([p.detach().flatten() for p in parameters])).abs().median() < 1e-7


@pytest.mark.parametrize("budget", [1, 100_000])
@pytest.mark.parametrize("case", CASES[:3])
def test_one_rank_matches_plain_pytorch_however_the_batch_is_split(one_rank, case, budget):
    assert_matches_plain_pytorch(case, *deepspeed_step(case, budget))


def three_steps(folder, *, resume=False, muon=False):
    learner, batch = Learner(objective_of("stage 3"), config_of(muon=muon), steps=10), share_of("stage 3")
    if resume:
        learner.restore(folder / "saved", 2)
    else:
        learner.update(1, batch)
        learner.update(2, batch)
        learner.save(folder / "saved")
    learner.update(3, batch)
    return torch.cat([weight.detach().flatten() for weight in learner.policy.tuned().values()])


def with_a_bad_step(bad):
    """The state before and after a step whose gradient is not finite on some rank, and after the next."""
    learner, batch, states = Learner(objective_of("stage 1"), config_of(muon=True), steps=10), share_of("stage 1"), []
    for step in (1, 2, 3):
        factor = torch.nan if bad and step == 2 else 1
        with learner.policy.vlim.projector.register_forward_hook(lambda *call, factor=factor: call[2] * factor):
            skipped = learner.update(step, batch).means()["learner/skipped"]
        states.append((skipped, {name: tensor.clone() for name, tensor in learner.engine.state().items()}))
    return states


def _rank_main(rank, folder):
    torch.set_num_threads(1)
    join(rank, 2, (folder / "store").as_uri(), torch.device("cpu"))
    results = {case: deepspeed_step(case, budget=1) for case in CASES}
    results["muon"] = three_steps(folder, muon=True)
    results["skipping"] = with_a_bad_step(bad=rank == 1)
    results["three steps"] = three_steps(folder)
    branches = sorted(sum(map(torch.numel, weights)) for weights in objective_of("stage 3").branches().values())
    for size, bucket in zip(BUCKETS, (branches[0] // 2, sum(branches) // 2), strict=True):
        engine.BUCKET = bucket
        results[size] = deepspeed_step("stage 3", budget=1)
    torch.save(results, folder / f"{rank}.pt")
    dist.destroy_process_group()


@pytest.fixture(scope="module")
def two_ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    torch.multiprocessing.spawn(_rank_main, (folder,), nprocs=2)
    return folder, [torch.load(folder / f"{rank}.pt") for rank in (0, 1)]


@pytest.mark.parametrize("case", CASES)
def test_two_ranks_match_plain_pytorch_even_when_one_has_nothing_to_learn(two_ranks, case):
    first, second = (results[case] for results in two_ranks[1])
    assert all(torch.equal(first[1][name], second[1][name]) for name in first[1])
    assert_matches_plain_pytorch(case, *first)


@pytest.mark.parametrize("bucket", BUCKETS)
def test_two_ranks_match_plain_pytorch_when_a_branch_is_larger_than_zeros_bucket(two_ranks, bucket):
    """So it is at the paper's size, and DeepSpeed reduces such a parameter in another way."""
    assert_matches_plain_pytorch("stage 3", *two_ranks[1][0][bucket])


def test_a_checkpoint_of_two_ranks_carries_on_with_one(two_ranks, one_rank):
    folder, (results, _) = two_ranks
    assert (three_steps(folder, resume=True) - results["three steps"]).abs().mean() < 1e-7


def test_muon_changes_the_update_alike_on_every_rank(two_ranks):
    first, second = two_ranks[1]
    assert torch.equal(first["muon"], second["muon"])
    assert (first["muon"] - first["three steps"]).abs().mean() > 1e-5


def test_stage_two_freezes_the_vlim_when_told(one_rank):
    objective = Supervised(tiny(), SftConfig(vlim_steps=1, region_grid=16), stage=2, seed=0)
    learner, changed = Learner(objective, config_of(weight_decay=0.05), steps=10), []
    for step in (1, 2):
        before = {name: weight.clone() for name, weight in learner.policy.tuned().items()}
        learner.update(step, as_batch(mixed_samples()))
        after = learner.policy.tuned()
        changed.append({name.split(".")[0] for name, new in after.items() if not new.equal(before[name])})
    assert changed == [{"vlim", "contour"}, {"contour"}]


def test_a_gradient_that_is_not_finite_on_one_rank_changes_nothing_on_any(two_ranks):
    for results in two_ranks[1]:
        skipped, (before, after, following) = zip(*results["skipping"], strict=True)
        torch.testing.assert_close(after, before, atol=0, rtol=0)
        assert (skipped, following["adam_steps"]) == ((0, 1, 0), 2)
        assert all(tensor.isfinite().all() for tensor in following.values())


def test_the_rates_warm_up_and_then_follow_a_cosine():
    config = LearnerConfig(head_rate=1, warmup_steps=10, final_rate_share=0.2)
    assert [config.rates(step, 110)["head"] for step in (1, 10, 60, 110)] == pytest.approx([0.1, 1, 0.6, 0.2])


@pytest.mark.parametrize("seed", range(10))
def test_micro_batches_hold_every_item_once_within_the_budget_and_split_only_rows_that_exceed_it(seed):
    rng = np.random.default_rng(seed)
    rows = [(rng.integers(10, 500), rng.integers(5, 200, rng.integers(1, 6))) for _ in range(rng.integers(1, 30))]
    row_of = np.repeat(range(len(rows)), [len(items) for _, items in rows])
    tokens, batches = np.concatenate([items for _, items in rows]), micro_batches(rows, 600)
    assert sorted(item for batch in batches for item in batch) == list(range(len(tokens)))
    for batch in batches:
        assert len(batch) == 1 or tokens[batch].sum() + sum(rows[row][0] for row in set(row_of[batch])) <= 600
    for row, (photo, items) in enumerate(rows):
        assert (sum(row in row_of[batch] for batch in batches) == 1) == (photo + sum(items) <= 600 or len(items) == 1)
