"""The annotation formats that others define."""

import base64
import io
import json
import pickle
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from support import write_json

from contour_rl.data import masks
from contour_rl.data.holdout import partition
from contour_rl.data.importers.naming import split_of
from contour_rl.data.sampler import Sampler
from contour_rl.data.store import Dataset
from contour_rl.scripts.cli import main


def square(x, y=10, side=10):
    return [x, y, x + side, y, x + side, y + side, x, y + side]


def photo(path, seed=0, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(np.random.default_rng(seed).integers(0, 255, (40, 60, 3), np.uint8)).save(path, **options)


@pytest.fixture
def load(tmp_path, capsys):
    """Import, and give the samples by id, or the one line of the error."""

    def load(*arguments):
        out = tmp_path / f"out{len(list(tmp_path.iterdir()))}"
        if main(["data", "import", *map(str, arguments), "--out", str(out)]):
            assert not list(tmp_path.glob(f"*{out.name}*"))
            (message,) = capsys.readouterr().err.splitlines()
            return message
        load.dataset, load.said = Dataset(out), capsys.readouterr().out
        return {sample.id: sample for sample in load.dataset.load(range(len(load.dataset)))}

    return load


def areas(samples):
    return {key: [masks.area(t.mask) if t.mask else t.box for t in sample.targets] for key, sample in samples.items()}


def instances(names, annotations, url=""):
    """`annotations` are an image, a category, a segmentation and any other fields. Ids count from 1."""
    return {
        "images": [
            {"id": n, "file_name": name, "width": 60, "height": 40, "coco_url": url} for n, name in enumerate(names, 1)
        ],
        "annotations": [
            {"id": n, "image_id": image, "category_id": category, "segmentation": shape, "area": 100, **dict(*more)}
            for n, (image, category, shape, *more) in enumerate(annotations, 1)
        ],
        "categories": [{"id": n, "name": name} for n, name in enumerate(["heading", "cup", "hot dog"])],
    }


CROWD = {"size": [40, 60], "counts": [40, 80, 2280]}, {"iscrowd": 1}
OBJECTS = [
    (1, 1, [square(0), square(20)]),
    (1, 1, [square(40)]),
    (2, 1, [square(0)]),
    (2, 1, *CROWD),
    (2, 2, [square(5)]),
]


def ref(number, ann_id, split="train", image=1, sentences=1):
    texts = [{"sent_id": 10 * number + index, "sent": "left cup"} for index in range(sentences)]
    return {"image_id": image, "ann_id": ann_id, "split": split, "file_name": "1_9.jpg", "sentences": texts}


def write_refer(root, refs, general=()):
    for number in (1, 2):
        photo(root / f"images/mscoco/images/train2014/COCO_train2014_{number:012}.jpg", number)
    for name in ("refcoco+", "gRefCOCO")[: 1 + bool(general)]:
        write_json(root / name / "instances.json", instances([f"COCO_train2014_{n:012}.jpg" for n in (1, 2)], OBJECTS))
    (root / "refcoco+/refs(unc).p").write_bytes(pickle.dumps(refs, protocol=2))
    if general:
        write_json(root / "gRefCOCO/grefs(unc).json", general)
    return root


def test_the_refer_layout_with_grefcoco(tmp_path, load):
    general = [
        ref(1, [1, 2]),
        ref(2, [-1]),
        ref(3, 2),
        ref(4, [3, 4], image=2),
        ref(5, [4], image=2),
        ref(6, [1], sentences=0),
    ]
    samples = load(write_refer(tmp_path / "refer", [ref(1, 1, "testA", sentences=2)], general))
    assert areas(samples) == {
        **{"refcoco+/10": [200], "refcoco+/11": [200], "grefcoco/10": [200, 100], "grefcoco/20": []},
        **{"grefcoco/30": [100], "grefcoco/40": [100], "grefcoco/50": []},
    }
    assert {sample.split for sample in samples.values()} == {"refcoco+/testA", "grefcoco/train"}
    assert "Skipped refs with no sentence: 1" in load.said
    parts = partition(load.dataset, None, 10, need_masks=True)
    assert [sample.id for sample in load.dataset.load(parts.train)] == ["grefcoco/40"]
    assert parts.dropped == {"on 1 photos that are also in an evaluation split": 3, "whose only targets are crowds": 1}


@pytest.mark.parametrize(
    ("refs", "cause"),
    [
        ([Path("anything")], "refs(unc).p can't be read: it asks for pathlib"),
        ([ref(1, 1), ref(2, 99)], "refs(unc).p, record 1: instances.json has no annotation 99"),
        ([ref(1, 3)], "record 0: it refers to an annotation of another image"),
        ([{"image_id": 1}], "record 0: a field is missing or of the wrong kind ('ann_id')"),
        ({"a": 1}, "must hold a list of refs"),
    ],
)
def test_a_bad_refs_file_is_named(tmp_path, load, refs, cause):
    assert cause in load(write_refer(tmp_path / "refer", refs))


def write_coco(root, annotations=OBJECTS, url="", subset="default", photos="images/default"):
    names = [f"{number:012}.jpg" for number in (1, 2, 3)]
    for number, name in enumerate(names, 1):
        photo(root / photos / name, number, quality=50)
    write_json(root / f"annotations/instances_{subset}.json", instances(names, annotations, url))
    return root


def by_name(samples):
    return {key.split("/", 3)[3]: value for key, value in areas(samples).items()}


def test_cocos_own_crowds_give_no_expression_and_its_empty_photos_are_empty(tmp_path, load):
    speck = (1, 1, [[5, 5, 5, 5, 6, 5, 6, 5]], {"area": 0})
    url = "http://images.cocodataset.org/val2017/1.jpg"
    samples = load(write_coco(tmp_path / "coco", [*OBJECTS, speck], url, "val2017", "val2017"))
    found = by_name(samples)
    assert found.pop("3/cup", None) == [] or found.pop("3/hot dog") == []
    assert found == {"1/cup": [200, 100], "1/hot dog": [], "2/hot dog": [100]}
    assert {sample.split for sample in samples.values()} == {"coco/val"}
    assert "with a crowd in the photo: 2" in load.said
    assert "too small to cover a pixel: 1" in load.said


def test_a_tools_export_stops_at_what_is_ambiguous_and_names_the_flag(tmp_path, load):
    root = write_coco(tmp_path / "task", [*OBJECTS, (1, 2, [], {"bbox": [1, 2, 3, 4]})])
    assert "instances_default.json, annotation 4 has iscrowd: give --crowds" in load(root)
    assert "image 3 has no labels: give --unlabelled" in load(root, "--crowds", "objects")
    found = by_name(load(root, "--crowds", "objects", "--unlabelled", "skip"))
    assert found == {"1/cup": [200, 100], "1/hot dog": [(1, 2, 4, 6)], "2/cup": [100, 80], "2/hot dog": [100]}
    assert (load.dataset.splits, "photos with no labels: 1" in load.said) == (["task/train"], True)
    found = by_name(load(root, "--crowds", "skip", "--unlabelled", "empty"))
    assert sorted(key[0] for key in found) == ["1", "1", "2", "3"]


def test_roboflows_folders_give_the_splits(tmp_path, load):
    for seed, folder in enumerate(("train", "valid")):
        photo(tmp_path / "cups" / folder / "a.jpg", seed)
        write_json(tmp_path / "cups" / folder / "_annotations.coco.json", instances(["a.jpg"], OBJECTS[:1]))
    assert [sample.split for sample in load(tmp_path / "cups").values()] == ["cups/train", "cups/val"]


@pytest.mark.parametrize(
    ("annotation", "cause"),
    [
        ((1, 1, [[1, 1, 9, 9]]), "image 1: annotation 1: a polygon needs at least three points"),
        ((1, 1, [[1, 1, 5, 1, 9, 1]]), "image 1: annotation 1: an instance covers no pixel"),
        ((1, 1, {"size": [4, 6], "counts": [24]}), "annotation 1: an RLE's size is [4, 6]"),
        ((7, 1, [square(0)]), "annotation 1: its image_id 7 is not in the file"),
    ],
)
def test_a_bad_annotation_is_named(tmp_path, load, annotation, cause):
    message = load(write_coco(tmp_path / "task", [annotation]), "--unlabelled", "skip")
    assert "instances_default.json" in message
    assert cause in message


def test_no_photo_of_any_evaluation_split_is_trained_on_even_under_another_name_or_saved_again(tmp_path, load):
    refer = write_refer(tmp_path / "refer", [ref(1, 1, "val")])
    coco = write_coco(tmp_path / "coco", OBJECTS, "http://images.cocodataset.org/train2017/1.jpg", "train", "train2017")
    (tmp_path / "copy.jpg").write_bytes((coco / "train2017/000000000002.jpg").read_bytes())
    write_json(tmp_path / "mine.jsonl", {"image": "copy.jpg", "expression": "a", "split": "test"})
    load(refer, coco, tmp_path / "mine.jsonl", "--images", coco / "train2017")
    parts = partition(load.dataset, None, 10, need_masks=True)
    sampler = Sampler(load.dataset, parts.train, per_step=20, expressions_per_image=4, seed=0)
    assert {sample.photo.origin for sample in load.dataset.load(sampler.batch(1))} == {"coco/3"}
    assert parts.dropped == {"on 2 photos that are also in an evaluation split": 3}


def shape(label, kind, points, group=None, **more):
    return {
        "label": label,
        "shape_type": kind,
        "points": np.reshape(points, (-1, 2)).tolist(),
        "group_id": group,
        **more,
    }


def test_labelme(tmp_path, load):
    Image.new("1", (4, 3), 1).save(patch := io.BytesIO(), "PNG")
    shapes = [
        *(shape("cup", "polygon", square(x), group) for x, group in ((0, 0), (20, 0), (40, None))),
        shape("cup", "rectangle", [0, 0, 40, 30], 0),
        shape("lid", "rectangle", [30, 20, 10, 5]),
        shape("ball", "circle", [30, 20, 30, 30]),
        shape("stain", "mask", [5, 6, 8, 8], mask=base64.b64encode(patch.getvalue()).decode()),
        shape("tip", "point", [3, 3]),
    ]
    root = tmp_path / "kitchen"
    for seed, (name, own) in enumerate({"a": shapes, "val/b": shapes[:1], "c": []}.items()):
        photo(root / f"{name}.jpg", seed)
        write_json(root / f"{name}.json", {"imagePath": f"C:\\Users\\me\\{name[-1]}.jpg", "shapes": own})
    (root / "._a.json").write_bytes(b"\0\5\x16\7")
    assert "c.json has no labels: give --unlabelled" in load(root)
    samples = load(root, "--unlabelled", "empty")
    assert areas(samples) == {
        "kitchen/train/a/cup": [200, 100],
        "kitchen/train/a/lid": [(10, 5, 30, 20)],
        "kitchen/train/a/ball": [pytest.approx(314, abs=8)],
        "kitchen/train/a/stain": [12],
        "kitchen/val/val/b/cup": [100],
        "kitchen/train/c/ball": [],
    }
    assert samples["kitchen/train/a/stain"].targets[0].box == (5, 6, 9, 9)
    assert "such as points and lines: 1" in load.said
    write_json(root / "a.json", {"imagePath": "a.jpg", "shapes": [shapes[0], shape("cup", "polygon", [1, 1, 5, 5])]})
    assert "a.json: shape 1: a polygon needs at least three points" in load(root / "a.json")


def test_locate_anythings_conversations(tmp_path, load):
    def write(*answers):
        question = {"from": "human", "value": "Locate all the instances that match the following description: a lid."}
        rows = [{"image": "a.jpg", "conversations": [question, {"from": "gpt", "value": text}]} for text in answers]
        (tmp_path / "boxes.jsonl").write_text(
            "\n".join(map(json.dumps, [*rows, {"video": "a.mp4", "conversations": []}]))
        )
        return tmp_path / "boxes.jsonl", "--images", tmp_path / "root"

    photo(tmp_path / "root/a.jpg")
    box, swapped = "<box><100><250><500><1000></box>", "<box><500><0><0><500></box>"
    samples = load(
        *write(
            f"<ref>cup</ref>{box}{swapped}<ref>dog</ref><box>None</box><ref>cup</ref>{box}",
            "<ref>cat</ref><box>none</box><ref>tip</ref><box><5><5></box>",
            box,
        )
    )
    first, second = (6, 10, 30, 40), (0, 0, 30, 20)
    assert [
        (sample.expression, own) for sample, own in zip(samples.values(), areas(samples).values(), strict=True)
    ] == [
        ("cup", [first, second, first]),
        ("dog", []),
        ("cat", []),
        ("a lid", [first]),
    ]
    assert load.dataset.splits == ["boxes/train"]
    assert "labels given as points: 1" in load.said
    assert "not about one photo: 1" in load.said
    assert "boxes.jsonl, line 2: a box must hold" in load(*write(box, "<ref>a</ref><box><1><2><3><1001></box>"))


def test_real_files_give_the_counts_that_they_hold(real_data, load):
    samples = load(*(real_data / name for name in ("refer", "coco", "grefcoco-format")))
    files = [*real_data.glob("refer/*/refs(u*).p"), real_data / "grefcoco-format/grefs(unc).json"]
    expected = {}
    for file in files:
        name, loads = ("grefcoco", json.loads) if file.suffix == ".json" else (file.parent.name, pickle.loads)
        for one in loads(file.read_bytes()):
            count = (np.array(one["ann_id"]) != -1).sum()
            expected |= {f"{name}/{s['sent_id']}": (f"{name}/{one['split']}", count) for s in one["sentences"]}
    found = {key: (s.split, len(s.targets) + s.crowds) for key, s in samples.items() if not key.startswith("coco/")}
    assert found == expected

    published = [json.loads(path.read_bytes()) for path in real_data.glob("coco/annotations/*.json")]
    coco = [sample for key, sample in samples.items() if key.startswith("coco/")]
    assert len({sample.photo.id for sample in coco}) == sum(len(file["images"]) for file in published)
    skipped = sum(len(file["annotations"]) for file in published) - sum(len(sample.targets) for sample in coco)
    assert f"with a crowd in the photo: {skipped}," in load.said


def test_real_photos_that_leak_are_dropped(real_data, load):
    load(real_data / "refer")
    refs = [one for path in real_data.glob("refer/*/refs(u*).p") for one in pickle.loads(path.read_bytes())]
    measured = {one["image_id"] for one in refs if one["split"] != "train"}
    leaking = [one for one in refs if one["split"] == "train" and one["image_id"] in measured]
    photos, expressions = len({one["image_id"] for one in leaking}), sum(len(one["sentences"]) for one in leaking)
    parts = partition(load.dataset, None, 100, need_masks=True)
    assert parts.dropped == {f"on {photos} photos that are also in an evaluation split": expressions}
    assert not {s.photo.origin for s in load.dataset.load(parts.train)} & {f"coco/{number}" for number in measured}


@pytest.mark.parametrize(
    ("path", "split"),
    [
        ("cups_val/annotations/instances_default.json", "cups_val/val"),
        ("cups/test_set/instances_default.json", "cups/test"),
        ("KitchenTest/a.json", "KitchenTest/test"),
        ("cups/instances_testA.json", "cups/test"),
        ("cups/instances_valset.json", "cups/val"),
        ("cups/evaluation images/a.json", "cups/val"),
        ("cups_val/instances_Train.json", "cups_val/train"),
        ("test_project/instances_interval.json", "test_project/train"),
        ("cups/instances_trainval.json", "cups/train"),
        ("2024/annotations/a.json", "2024/train"),
    ],
)
def test_a_split_is_known_by_its_names(path, split):
    assert split_of(Path("/", path).parent, Path(path).stem) == split


def test_what_a_folder_import_passes_over_is_said_and_a_split_can_be_given(tmp_path, load):
    root = write_coco(tmp_path / "task", OBJECTS[:1])
    write_json(root / "annotations/val.json", {})
    load(root, "--unlabelled", "skip", "--split", "test")
    assert "must be named to be read: 1, first at" in load.said
    assert load.dataset.splits == ["task/test"]
    assert "unpack it first" in load(write_json(tmp_path / "task.zip", {}))


def test_paths_from_the_labellers_machine_and_cocos_old_addresses(tmp_path, load):
    photo(tmp_path / "pictures/train2014/a.jpg")
    content = instances(["../../label-studio/media/upload/1/a.jpg"], OBJECTS[:1])
    assert (
        len(load(write_json(tmp_path / "cups/result.json", content), "--images", tmp_path / "pictures/train2014")) == 1
    )
    content = instances(["a.jpg"], OBJECTS[:1], "http://mscoco.org/images/1")
    assert (
        len(load(write_json(tmp_path / "cups/instances_train2014.json", content), "--images", tmp_path / "pictures"))
        == 1
    )


def test_an_upside_down_photo_in_a_tools_export_needs_its_frame_named(tmp_path, load):
    exif = Image.Exif()
    exif[274] = 3
    photo(tmp_path / "a.jpg", exif=exif)
    file = write_json(tmp_path / "a.json", instances(["a.jpg"], OBJECTS[:1]))
    assert "a.jpg has an EXIF orientation: give --frame" in load(file)
    stored, displayed = (next(iter(load(file, "--frame", frame).values())).photo for frame in ("stored", "displayed"))
    assert stored.decode().rotate(180).tobytes() == displayed.decode().tobytes()
