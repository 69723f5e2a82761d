import json
import pickle
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from contour_rl.data import masks
from contour_rl.data.holdout import partition
from contour_rl.data.store import Dataset
from contour_rl.scripts.cli import main

SQUARE = [[10, 10, 30, 10, 30, 30, 10, 30]]
DENSE = np.zeros((40, 60), bool)
DENSE[10:30, 10:30] = True


@pytest.fixture
def folder(tmp_path):
    folder = tmp_path / "mes données"
    folder.mkdir()
    Image.fromarray(np.random.default_rng(0).integers(0, 255, (40, 60, 3), np.uint8)).save(folder / "1.jpg")
    Image.fromarray(DENSE).save(folder / "mask.png")
    return folder


def line(*instances, **fields):
    return json.dumps({"image": "1.jpg", "expression": "the cup", "instances": instances, **fields}, ensure_ascii=False)


def run_import(source):
    out = source.parent / "out"
    return main(["data", "import", str(source), "--out", str(out)]), out


def imported(folder, text):
    (folder / "a.jsonl").write_bytes(text.encode())
    code, out = run_import(folder / "a.jsonl")
    assert code == 0
    return Dataset(out).load(range(len(Dataset(out))))


def test_every_way_of_writing_an_object_gives_the_same_mask(folder):
    Image.fromarray(np.dstack([DENSE * 200] * 3 + [np.full(DENSE.shape, 255)]).astype(np.uint8)).save(
        folder / "rgba.png"
    )
    Image.fromarray(np.dstack([DENSE * 0] * 3 + [DENSE * 255]).astype(np.uint8)).save(folder / "alpha.png")
    Image.fromarray(DENSE.astype(np.uint16) * 256).save(folder / "deep.png")
    forms = [
        {"segmentation": SQUARE},
        {"segmentation": {"size": [40, 60], "counts": masks.encode(DENSE)["counts"].decode()}},
        {"segmentation": {"size": [40, 60], "counts": [410, *[20] * 39, 1210]}},
        *({"mask": name} for name in ("mask.png", "rgba.png", "alpha.png", "deep.png")),
    ]
    (sample,) = imported(folder, line(*forms))
    assert [target.box for target in sample.targets] == [(10, 10, 30, 30)] * len(forms)
    assert sample.masks == [masks.encode(DENSE)] * len(forms)


def test_a_file_with_a_byte_order_mark_crlf_and_blank_lines(folder):
    rows = [
        line({"box": [1, 2, 30, 40]}, id=7, split="val", hard=True),
        "",
        line(expression=" un  café\n", split="Train"),
        " ",
    ]
    first, second = imported(folder, "\ufeff" + "\r\n".join(rows))
    assert (first.id, first.split, first.extra, first.masks) == ("7", "val", {"hard": True}, [])
    assert (second.id, second.split, second.expression, second.targets) == ("3", "train", "un café", ())
    assert first.photo is second.photo


def test_coordinates_refer_to_the_photo_as_displayed(folder):
    exif = Image.Exif()
    exif[274] = 6
    Image.fromarray(DENSE).convert("RGB").rotate(90, expand=True).save(folder / "1.jpg", exif=exif, quality=95)
    (sample,) = imported(folder, line({"segmentation": SQUARE}))
    np.testing.assert_array_equal(np.asarray(sample.photo.decode())[..., 0] > 128, masks.decode(sample.masks[0]))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("{'image': 1}", "one whole JSON object"),
        ('{"image": "1.jpg"}', "expression: Field required"),
        ('{"image": "1.jpg", "expression": "a", "instance": []}', "did you mean instances"),
        ('{"image": "1.jpg", "expression": "a", "mask": "mask.png"}', "it has mask but no instances"),
        (line({"segmentation": [[0.1, 0.1, 0.9, 0.1, 0.9, 0.9]]}), "not fractions"),
        (line(image="2.jpg"), "2.jpg can't be read"),
        (line(image="cut.jpg"), "cut.jpg can't be read"),
        (line(image="a.jsonl"), "not a picture"),
        (line(expression=" "), "is empty"),
        (line(expression="a" * 1001), "limit is 1,000"),
        (line({}), "needs a segmentation"),
        (line({"segmentation": [[1, 1, 5, 5]]}), "three points"),
        (line({"segmentation": [[1, 1, 5, 1, 9, 1]]}), "covers no pixel"),
        (line({"segmentation": [[1, 1, 5, 1, 1e12, 9]]}), "far outside"),
        (line({"segmentation": SQUARE[0]}), "list of polygons"),
        (line({"segmentation": {"size": [60, 40], "counts": [2400]}}), "size is [60, 40]"),
        (line({"segmentation": {"size": [40, 60], "counts": "123"}}), "add up to"),
        (line({"mask": "small.png"}), "small.png is 5x5"),
        (line({"mask": "1.jpg"}), "save masks as PNG"),
        (line({"box": [30, 30, 10, 10]}), "x1, y1, x2, y2"),
        (line({"box": [0.1, 0.1, 0.5, 0.5]}), "not fractions"),
    ],
)
def test_a_bad_line_gets_one_line_that_names_it_and_leaves_nothing(folder, capsys, text, cause):
    (folder / "cut.jpg").write_bytes((folder / "1.jpg").read_bytes()[:1200])
    Image.new("L", (5, 5)).save(folder / "small.png")
    (folder / "a.jsonl").write_text(f"{line()}\n{text}\n", encoding="utf-8")
    before = set(folder.iterdir())
    assert run_import(folder / "a.jsonl")[0] == 1
    (message,) = capsys.readouterr().err.splitlines()
    assert "a.jsonl, line 2: " in message
    assert cause in message
    assert set(folder.iterdir()) == before


def write_refer(folder, refs):
    (photos := folder / "images/train2014").mkdir(parents=True)
    (folder / "1.jpg").rename(photos / "1.jpg")
    (own := folder / "refcoco").mkdir()
    parts = [*SQUARE, [40, 0, 50, 0, 50, 10, 40, 10]]
    images = [{"id": 5, "file_name": "1.jpg", "width": 60, "height": 40}]
    (own / "instances.json").write_text(
        json.dumps({"images": images, "annotations": [{"id": 9, "segmentation": parts}]})
    )
    (own / "refs(unc).p").write_bytes(pickle.dumps(refs, protocol=2))


def test_the_refer_layout(folder):
    sentences = [{"sent_id": 1, "sent": "left cup"}, {"sent_id": 2, "sent": "cup"}]
    write_refer(
        folder, [{"image_id": 5, "ann_id": 9, "split": "testA", "file_name": "1_9.jpg", "sentences": sentences}]
    )
    first, second = Dataset(run_import(folder)[1]).load([0, 1])
    assert (first.id, first.split, first.expression, second.id) == (
        "refcoco/1",
        "refcoco/testA",
        "left cup",
        "refcoco/2",
    )
    assert [masks.area(mask) for mask in first.masks] == [500]


def test_a_pickle_that_asks_for_a_global_is_refused(folder, capsys):
    write_refer(folder, [Path("anything")])
    assert run_import(folder)[0] == 1
    assert "refs(unc).p can't be read: it asks for pathlib" in capsys.readouterr().err


def test_real_refer_files(real_data, tmp_path):
    assert main(["data", "import", str(real_data / "refer"), "--out", str(tmp_path / "refer")]) == 0
    dataset = Dataset(tmp_path / "refer")
    refs = [ref for path in real_data.glob("refer/*/refs(u*).p") for ref in pickle.loads(path.read_bytes())]
    assert len(dataset) == sum(len(ref["sentences"]) for ref in refs)
    measured = {ref["image_id"] for ref in refs if ref["split"] != "train"}
    leaking = sum(len(ref["sentences"]) for ref in refs if ref["split"] == "train" and ref["image_id"] in measured)
    assert sum(partition(dataset, None, 100, need_masks=True).dropped.values()) == leaking
