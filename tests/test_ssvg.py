"""The SSVG head: its losses, and every command that takes it."""

import json
import math
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from running import rows
from support import as_batch, loss_of, mixed_samples, needs_spacy, printed, run, tiny_ssvg

from contour_rl.data import masks, syntax
from contour_rl.data.tally import Tally
from contour_rl.policy import Segmenter, direct
from contour_rl.policy.grids import Grids
from contour_rl.policy.packing import Query
from contour_rl.scripts.cli import main
from contour_rl.sft import ssvg
from contour_rl.sft.config import SftConfig

pytestmark = needs_spacy
NO_RAY = "cluster.address=none"
TEXTS = ["the red star", "all stars", "the moon", "the ring below the snake", "the blob beside the blob"]


def objective_of(policy, stage=2):
    return ssvg.Ssvg(policy, SftConfig(tune="all", dropout=0), stage, seed=0)


def read(policy, texts):
    (view,) = policy.vlim.look([mixed_samples()[0].photo])
    return direct.refine(policy, policy.vlim([Query(view, text) for text in texts]), syntax.parse(texts))


def verification_of(texts, policy):
    """The mean that a step logs, and the subjects that its verifier rebuilt."""
    objective, tally, rebuilt = objective_of(policy), Tally(), []
    batch = as_batch([replace(mixed_samples()[0], expression=text) for text in texts])
    with policy.ssvg.verifier.register_forward_hook(lambda *call: rebuilt.append(call[2].detach())):
        loss_of(objective, objective.prepare(1, batch, tally), tally)
    return tally.means()["loss/verification"], rebuilt[0]


def test_the_negatives_are_other_subject_words_and_the_object_where_there_is_one():
    policy = tiny_ssvg()
    found, rebuilt = verification_of(TEXTS, policy)

    def weight(index, word):
        ids = torch.tensor(policy.vlim.prompter.tokenizer.encode(f" {word}").ids)
        return math.exp(F.cosine_similarity(rebuilt[index], policy.vlim.words(ids).detach().mean(0), dim=0) / 0.07)

    words = [
        ("star", "moon ring blob"),
        ("stars", "moon ring blob"),
        ("moon", "star stars ring blob"),
        ("ring", "star stars moon blob snake"),
        ("blob", "star stars moon ring"),
    ]
    each = [
        math.log(1 + sum(weight(i, w) for w in rest.split()) / weight(i, own)) for i, (own, rest) in enumerate(words)
    ]
    assert found == pytest.approx(np.mean(each), rel=1e-4)


def test_samples_of_one_subject_have_no_negative_but_an_object():
    assert verification_of(["the red star", "all stars", "the star near the star"], tiny_ssvg())[0] == 0
    assert verification_of(["the star near the moon"], tiny_ssvg())[0] > 0


def test_the_verification_loss_reaches_the_box_and_not_the_text_targets(monkeypatch):
    monkeypatch.setattr(ssvg, "MASK_WEIGHTS", dict.fromkeys(ssvg.MASK_WEIGHTS, 0.0))
    monkeypatch.setattr(ssvg, "BOX_WEIGHTS", dict.fromkeys(ssvg.BOX_WEIGHTS, 0.0) | {"verification": 1.0})
    policy = tiny_ssvg().requires_grad_()
    objective, table = objective_of(policy), policy.vlim.token_tables()[0]
    lessons = objective.prepare(1, as_batch([replace(mixed_samples()[0], expression=text) for text in TEXTS]), Tally())
    loss_of(objective, lessons, Tally()).backward()
    assert policy.ssvg.box[-1].weight.grad.abs().sum(dim=1).min() > 0
    assert table.grad.any()

    # Words reach the box through the language model. With that way shut, they must get nothing.
    policy.zero_grad()
    with policy.ssvg.text.register_forward_hook(lambda *call: call[2].detach()):
        loss_of(objective, lessons, Tally()).backward()
    (star,) = policy.vlim.prompter.tokenizer.encode(" star").ids
    assert table.grad.any()
    assert not table.grad[star].any()


@torch.no_grad()
def test_the_verifier_can_not_tell_the_subject_from_the_text_but_does_see_the_box():
    policy = tiny_ssvg()
    refined, phrases = read(policy, ["the red star", "the red moon", "the red hippopotamus", "the blue star"])
    boxes = torch.tensor([[0.1, 0.2, 0.5, 0.6]] * 4)
    star, moon, longer, blue = policy.ssvg.verifier(refined.plain, boxes, phrases)
    torch.testing.assert_close((moon, longer), (star, star), atol=1e-5, rtol=0)
    assert (blue - star).norm() > 0.01
    assert (policy.ssvg.verifier(refined.plain, boxes + 0.3, phrases)[0] - star).norm() > 0.01


@torch.no_grad()
def test_refinement_follows_its_formula_and_has_no_context_map_without_a_context():
    policy = tiny_ssvg()
    refined, phrases = read(policy, ["the red star", "the ring below the snake"])
    subject = refined.words[0][phrases.subject[0]].mean(0)
    expected = (policy.ssvg.refinement.keys[0](refined.plain.states[0]) @ subject / len(subject) ** 0.5).sigmoid()
    torch.testing.assert_close(refined.subject_map[0], expected)
    assert refined.context_map.any(dim=1).tolist() == [False, True]
    gain = 1 + 0.1 * refined.subject_map - 0.1 * refined.context_map
    torch.testing.assert_close(refined.grids.states, refined.plain.states * gain[..., None])


@torch.no_grad()
@pytest.mark.parametrize("seed", range(3))
def test_sampling_padded_grids_is_grid_sample_on_each(seed):
    vlim, points = tiny_ssvg().vlim, torch.rand(4, 30, 2, generator=torch.Generator().manual_seed(seed)) * 1.4 - 0.2
    views = vlim.look([sample.photo for sample in mixed_samples()[::2]])
    grids = Grids.of([view.features for view in views], views, range(4))
    assert len({view.grid for view in views}) > 2
    for view, states, own, found in zip(views, grids.states, points, grids.sample(points), strict=True):
        picture = states[: len(view.features)].T.unflatten(1, view.grid)[None]
        expected = F.grid_sample(picture, 2 * own[None, None] - 1, padding_mode="border", align_corners=False)
        torch.testing.assert_close(found, expected[0, :, 0].T, atol=2e-4, rtol=1e-4)


def test_box_and_mask_terms_on_worked_examples():
    boxes = torch.tensor([[0, 0, 0.5, 0.5], [0, 0, 0.5, 0.5], [0, 0, 0.25, 0.5]])
    terms = ssvg.box_terms(boxes, torch.tensor([[0, 0, 0.5, 0.5], [0.5, 0.5, 1, 1], [0, 0, 0.5, 0.5]]))
    assert (terms["box_l1"].tolist(), terms["box_giou"].tolist()) == ([0, 2, 0.25], [0, 1.5, 0.5])
    truth, real = torch.tensor([[[1.0, 0], [0, 0]]]), torch.tensor([[True, False]])
    terms = ssvg.mask_terms(torch.zeros(1, 2, 2), truth, real)
    assert (terms["focal"].item(), terms["dice"].item()) == pytest.approx((math.log(2) / 8, 1 / 3))


@pytest.mark.parametrize("stage", [1, 2])
def test_the_loss_is_the_same_alone_and_batched_and_every_weight_learns(stage):
    objective = objective_of(policy := tiny_ssvg(), stage)
    samples = [*mixed_samples(), replace(mixed_samples()[0], expression=TEXTS[3])]
    whole = loss_of(objective, lessons := objective.prepare(1, as_batch(samples), Tally()), Tally())
    assert sum(loss_of(objective, [one], Tally()).item() for one in lessons) == pytest.approx(whole.item(), rel=1e-4)
    whole.backward()
    assert [name for name, parameter in policy.ssvg.named_parameters() if not parameter.grad.any()] == []


def test_a_perfect_prediction_gives_back_the_mask_on_a_photo_that_is_not_square():
    objective, sample = objective_of(policy := tiny_ssvg()), mixed_samples()[2]
    (view,) = policy.vlim.look([sample.photo])
    cells = policy.ssvg.to_cells(objective._coverage(sample, view.grid))
    with policy.ssvg.register_forward_hook(lambda *call: (call[2][0], cells[None] - 0.5)):
        found = Segmenter(policy).predict(sample.photo.decode(), "it")
    assert masks.iou(found.rles, sample.masks).item() > 0.85


@pytest.fixture(scope="module")
def trained(scenes, tmp_path_factory):
    out = tmp_path_factory.mktemp("ssvg") / "run"
    run(
        "sft",
        "tiny",
        "head=ssvg",
        f"data={scenes}",
        f"out={out}",
        "steps=60",
        "expressions_per_step=32",
        "eval_split=val",
        NO_RAY,
    )
    return out


def test_it_learns_and_eval_gives_what_the_run_measured(trained, scenes, capsys):
    summary, steps = json.loads((trained / "summary.json").read_text()), rows(trained)
    for term in ("loss/box_giou", "loss/verification"):
        assert np.mean([row[term] for row in steps[-10:]]) < 0.9 * np.mean([row[term] for row in steps[:5]])
    assert printed(capsys, "eval", trained / "final", scenes, "--split", "val") == pytest.approx(summary["after"])


def test_predict_shows_the_parse_the_maps_and_a_confidence(trained, tmp_path, capsys):
    mixed_samples()[2].photo.decode().save(photo := tmp_path / "photo.png")
    texts = [f"things below the {colour} one" for colour in ("red", "blue")] + ["the lowest thing"]
    records = printed(capsys, "predict", trained / "final", photo, *texts, "--out", tmp_path)["predictions"]
    assert records[0]["parse"] == {"subject": "things", "context": "below the red one", "object": "one"}
    assert any(record["boxes"] for record in records)
    for record, found in zip(records, Segmenter.from_pretrained(trained / "final").predict(photo, texts), strict=True):
        assert record == {"image": str(photo), **found.to_json()}
        assert len(found) == len(found.polygons) == len(found.masks) == (found.confidence is not None)
    assert Image.open(tmp_path / "the-lowest-thing/maps/photo.jpg").width > 600


def test_what_needs_contours_says_so(trained, scenes, tmp_path, capsys):
    for words, message in (
        (["train", "tiny", f"model={trained}/final", f"out={tmp_path}"], "stage III needs the contour head"),
        (["train", "tiny", "head=ssvg", f"out={tmp_path}"], "stage III needs the contour head"),
        (["eval", f"{trained}/final", str(scenes), "--true-boxes"], "--true-boxes needs the contour head"),
        (["train", "tiny", "reward=vscv", "scoring.verifier=tiny", f"out={tmp_path}"], "tiny has no verifier"),
        (["train", "tiny", "reward=vscv", f"out={tmp_path}"], "scoring.verifier"),
    ):
        assert main(words) == 1
        assert message in capsys.readouterr().err


def test_the_verifier_is_a_reward_with_a_credit_for_each_box(trained, short_run, tmp_path, capsys):
    run(*short_run, f"out={tmp_path}", "steps=3", "reward=vscv", f"scoring.verifier={trained}/final", NO_RAY)
    log = pd.read_parquet(tmp_path / "rollouts")
    boxed = log[(log.targets > 0) & (log.boxes.map(len) > 0)]
    expected = boxed.credits.map(np.sum) / np.maximum(boxed.credits.map(len), boxed.targets)
    assert boxed.reward.tolist() == pytest.approx(expected.tolist(), abs=1e-6)
    assert boxed.credits.map(np.ptp).max() > 0
    assert not any(row["reward/failed"] for row in rows(tmp_path))
    again = printed(capsys, "reward", "try", tmp_path, "vscv")
    assert again["new"]["mean"] == pytest.approx(log.reward.mean(), abs=1e-3)
