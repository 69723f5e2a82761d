"""The scenes, the store, the sampler and what is held out."""

import json
from collections import Counter
from dataclasses import replace
from itertools import groupby

import numpy as np
import pytest
from scipy.ndimage import label

from contour_rl.data import masks
from contour_rl.data.errors import UserError
from contour_rl.data.generate import scene_samples
from contour_rl.data.holdout import partition
from contour_rl.data.sample import Target
from contour_rl.data.sampler import Sampler
from contour_rl.data.store import Dataset, write_dataset


def test_scenes_pose_the_whole_problem():
    samples = [sample for number in range(80) for sample in scene_samples("train", number, seed=3)]
    assert {min(2, len(sample.targets)) for sample in samples} == {0, 1, 2}
    assert {"the", "all", "things"} == {sample.expression.split()[0] for sample in samples}
    assert any(label(masks.decode(mask))[1] > 1 for sample in samples for mask in sample.masks)
    for sample in samples:
        overlaps = masks.iou(sample.masks, sample.masks)
        np.testing.assert_array_equal(overlaps, np.eye(len(overlaps)))  # No mask is empty, and none shares a pixel.


def test_a_scene_depends_on_its_seed_split_and_number_alone():
    assert scene_samples("train", 4, 0) == scene_samples("train", 4, 0)
    others = [("train", 4, 0), ("val", 4, 0), ("train", 5, 0), ("train", 4, 1)]
    assert len({scene_samples(*other)[0].photo.encoded for other in others}) == 4


def test_the_store_gives_back_what_it_was_given_and_holds_each_photo_once(tmp_path):
    photos = [scene_samples("train", number, 0) for number in range(20)]
    photos[3][0] = replace(photos[3][0], targets=(Target((1, 2, 3.5, 4), None),), extra={"note": ["é", 1]})
    write_dataset(tmp_path / "data", photos)
    dataset, samples = Dataset(tmp_path / "data"), [sample for own in photos for sample in own]
    order = np.random.default_rng(0).permutation(len(samples))
    assert dataset.load(order) == [samples[number] for number in order]
    assert (tmp_path / "data/photos.parquet").stat().st_size < 1.5 * sum(len(own[0].photo.encoded) for own in photos)


def test_a_data_set_is_never_overwritten_or_left_half_written(scenes, tmp_path):
    def failing():
        yield from (scene_samples("train", number, 0) for number in range(10))
        raise UserError("bad record")

    with pytest.raises(UserError, match="already exists"):
        write_dataset(scenes, [])
    with pytest.raises(UserError, match="bad record"):
        write_dataset(tmp_path / "data", failing())
    assert list(tmp_path.iterdir()) == []


def test_a_folder_that_appears_during_an_import_is_not_replaced(tmp_path):
    def slow():
        write_dataset(tmp_path / "data", [scene_samples("val", 0, 0)])
        yield scene_samples("train", 0, 0)

    with pytest.raises(UserError, match="already exists"):
        write_dataset(tmp_path / "data", slow())
    assert Dataset(tmp_path / "data").splits == ["val"]


def test_a_newer_format_is_refused_by_name(tmp_path):
    (tmp_path / "dataset.json").write_text(json.dumps({"format": "contour-rl data set", "version": 9}))
    with pytest.raises(UserError, match="format version 9"):
        Dataset(tmp_path)


def sampler_of(dataset, per_step=16, expressions_per_image=4, seed=0, **options):
    train = dataset.split("train")
    return Sampler(dataset, train, per_step=per_step, expressions_per_image=expressions_per_image, seed=seed, **options)


@pytest.mark.parametrize(("per_step", "together"), [(16, 4), (7, 3), (5, 1), (1000, 20)])
def test_each_epoch_holds_every_sample_once_in_a_new_order(scenes, per_step, together):
    dataset = Dataset(scenes)
    sampler, train = sampler_of(dataset, per_step, together), dataset.split("train").tolist()
    stream = [number for step in range(1, 2 * len(train) // per_step + 2) for number in sampler.batch(step)]
    first, second = stream[: len(train)], stream[len(train) : 2 * len(train)]
    assert sorted(first) == sorted(second) == train
    assert first != second


def test_a_photos_expressions_stay_together(scenes):
    dataset = Dataset(scenes)
    for together in (1, 2, 4, 8):
        photos = dataset.photo_of[sampler_of(dataset, 480, together).batch(1)]
        lengths = Counter(len(list(run)) for _, run in groupby(photos))
        assert lengths.most_common(1)[0][0] == min(lengths) == together


def test_a_batch_depends_on_the_seed_and_the_step_alone(scenes):
    dataset = Dataset(scenes)
    walked = sampler_of(dataset)
    batches = [walked.batch(step) for step in range(1, 80)]
    assert sampler_of(dataset).batch(79) == batches[-1]
    assert walked.batch(1) == batches[0] != sampler_of(dataset, seed=1).batch(1)


def test_no_target_samples_are_repeated_up_to_their_share(scenes):
    dataset = Dataset(scenes)
    drawn = sampler_of(dataset, 5000, no_target_share=0.5).batch(1)
    assert (dataset.target_counts[drawn] == 0).mean() == pytest.approx(0.5, abs=0.02)
    targeted = np.flatnonzero(dataset.target_counts)
    only = Sampler(dataset, targeted, per_step=len(targeted), expressions_per_image=4, seed=0, no_target_share=0.5)
    assert sorted(only.batch(1)) == targeted.tolist()


def two_sets(folder):
    photos = [scene_samples("train", number, 0) for number in range(30)]
    write_dataset(
        folder, [[replace(s, split="a/train" if n < 10 else "b.2/train") for s in own] for n, own in enumerate(photos)]
    )
    return Dataset(folder)


@pytest.mark.parametrize(("first", "second"), [(2, 1), (3.5, 0.25), (1, 0)])
def test_an_epoch_holds_each_set_as_often_as_its_weight(tmp_path, first, second):
    dataset = two_sets(tmp_path / "data")
    options = {"per_step": round(80 * first + 160 * second), "expressions_per_image": 4, "seed": 0}
    sampler = Sampler(dataset, np.arange(240), mix={"a": first, "b.2": second}, **options)
    counts = np.array([np.bincount(sampler.batch(step), minlength=240) for step in range(1, 61)])
    for own, weight in ((counts[:, :80], first), (counts[:, 80:], second)):
        assert np.floor(weight) == own.min() <= own.max() == np.ceil(weight)
        assert own.mean() == pytest.approx(weight, abs=0.02)
        assert own.mean(axis=0) == pytest.approx(np.full(own.shape[1], weight), abs=0.3)


def test_a_mix_that_names_no_set_or_leaves_nothing_is_refused(tmp_path):
    dataset, options = two_sets(tmp_path / "data"), {"per_step": 1, "expressions_per_image": 1, "seed": 0}
    for mix, message in (({"c": 1}, "mix.c: .* it has a, b.2"), ({"a": 0, "b.2": 0}, "leaves nothing")):
        with pytest.raises(UserError, match=message):
            Sampler(dataset, np.arange(240), mix=mix, **options)


@pytest.mark.parametrize("eval_split", [None, "val"])
def test_no_photo_that_is_measured_on_is_trained_on(tmp_path, eval_split):
    photos = [scene_samples("train", number, 0) for number in range(40)]
    photos[0][0] = replace(photos[0][0], split="val")
    photos[1][0] = replace(photos[1][0], targets=(Target((0, 0, 5, 5), None),))
    photos[2][0] = replace(photos[2][0], targets=next(s.targets[:1] for s in photos[2] if s.targets) * 17)
    write_dataset(tmp_path / "data", photos)
    dataset = Dataset(tmp_path / "data")
    parts = partition(dataset, eval_split, cap=12, need_masks=True)
    assert list(parts.dropped.values()) == [7, 1, 1]
    assert len(parts.held_out) == (1 if eval_split else 12)
    assert {sample.split for sample in dataset.load(parts.held_out)} == {eval_split or "train"}
    assert not set(dataset.photo_of[parts.train]) & {0, *dataset.photo_of[parts.held_out]}
