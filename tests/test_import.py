import csv
import io
import json
import re
import zlib

import numpy as np
import pytest
from PIL import Image

from contour_rl.data import masks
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


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("{'image': 1}", "one whole JSON object"),
        ('{"image": "1.jpg"}', "expression: Field required"),
        ('{"image": "1.jpg", "expression": "a", "instance": []}', "did you mean instances"),
        ('{"image": "1.jpg", "expression": "a", "mask": "mask.png"}', "it has mask but no instances"),
        (line({"segmentation": [[0.1, 0.1, 0.9, 0.1, 0.9, 0.9]]}), "not fractions"),
        (line(image="2.jpg"), "2.jpg: if it is elsewhere"),
        (line(image="cut.jpg"), "cut.jpg can't be read"),
        (line(image="a.jsonl"), "not a picture"),
        (line(expression=" "), "is empty"),
        (line(expression="a" * 1001), "limit is 1,000"),
        (line(image="huge.png"), "limit of 80,000,000 pixels"),
        (line(*[{"mask": "mask.png"}] * 10_001), "at most 10000"),
        (line().replace('"the cup"', "\u201cthe cup\u201d"), "curly quotes"),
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
    ids=lambda value: value[-40:],
)
def test_a_bad_line_gets_one_line_that_names_it_and_leaves_nothing(folder, capsys, text, cause):
    (folder / "cut.jpg").write_bytes((folder / "1.jpg").read_bytes()[:1200])
    Image.new("L", (5, 5)).save(folder / "small.png")
    header = b"IHDR" + (10_000).to_bytes(4) * 2 + bytes([8, 0, 0, 0, 0])
    small = (folder / "small.png").read_bytes()
    (folder / "huge.png").write_bytes(small[:12] + header + zlib.crc32(header).to_bytes(4) + small[33:])
    (folder / "a.jsonl").write_text(f"{line()}\n{text}\n", encoding="utf-8")
    before = set(folder.iterdir())
    assert run_import(folder / "a.jsonl")[0] == 1
    (message,) = capsys.readouterr().err.splitlines()
    assert "a.jsonl, line 2: " in message
    assert cause in message
    assert set(folder.iterdir()) == before


LINES = [line({"segmentation": SQUARE}, expression="le café, rouge"), line(split="val")]


def as_cells(separator):
    csv.writer(file := io.StringIO()).writerows([*text.split(separator), "", ""] for text in [*LINES, ""])
    return file.getvalue()


SAVED = {
    "old Mac": "\r".join(LINES).encode(),
    "PowerShell": "\r\n".join(LINES).encode("utf-16"),
    "joined files": b"".join(f"{text}\n".encode("utf-8-sig") for text in LINES),
    "trailing tabs and commas": "".join(f"  {text},\t\n" for text in LINES).encode(),
    "formatted": "\n".join(json.dumps(json.loads(text), indent=2) for text in LINES).encode(),
    "an array": json.dumps(list(map(json.loads, LINES)), indent=1).encode("utf-8-sig"),
    "one column of CSV": as_cells("\n").encode("utf-8-sig"),
    "many columns of CSV": as_cells(",").encode(),
    "pandas": "\n".join(text.replace("{", '{"id": NaN, ', 1) for text in LINES).encode(),
}


@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "a.jsonl.txt"])
@pytest.mark.parametrize("way", SAVED)
def test_a_file_as_editors_and_spreadsheets_save_it_gives_the_same_samples(folder, way, name):
    (folder / name).write_bytes(SAVED[way])
    code, out = run_import(folder / name)
    assert code == 0
    assert [(s.expression, s.split, s.masks) for s in Dataset(out).load([0, 1])] == [
        ("le café, rouge", "train", [masks.encode(DENSE)]),
        ("the cup", "val", []),
    ]


def test_a_file_in_a_code_page_is_refused_with_the_cause(folder, capsys):
    (folder / "a.jsonl").write_bytes(LINES[0].encode("cp1252"))
    assert run_import(folder / "a.jsonl")[0] == 1
    assert "a.jsonl is not Unicode text: save it as UTF-8" in capsys.readouterr().err


def test_a_path_may_have_backslashes_and_accents_in_either_form(folder):
    (folder / "mes photos").mkdir()
    (folder / "1.jpg").rename(folder / "mes photos/e\u0301te\u0301.jpg")
    assert imported(folder, line(image="mes photos\\\u00e9t\u00e9.jpg"))[0].photo.width == 60


def test_bad_records_can_be_skipped_and_are_counted(folder, capsys):
    (folder / "a.jsonl").write_text("\n".join([line(image="2.jpg"), line(), "{oops"]))
    assert main(["data", "import", str(folder / "a.jsonl"), "--out", str(folder / "out"), "--skip-bad"]) == 0
    assert re.search(r"Skipped bad records: 2, first at .*a.jsonl, line 1: .*2.jpg", capsys.readouterr().out)
    assert len(Dataset(folder / "out")) == 1


@pytest.mark.parametrize("seed", range(20))
def test_a_compressed_rle_is_read_as_pycocotools_wrote_it(seed):
    rng = np.random.default_rng(seed)
    dense = (rng.random((8, 6)) < rng.random()).repeat(rng.integers(1, 90, 8), 0).repeat(rng.integers(1, 90, 6), 1)
    assert masks.from_json(masks.to_json(masks.encode(dense)), *dense.shape) == masks.encode(dense)


def test_of_several_files_that_state_no_split_those_called_val_are_not_trained_on(folder):
    (folder / "val").mkdir()
    for name in ("train", "val", "more", "val/more"):
        (folder / f"{name}.jsonl").write_text(line(image=str(folder / "1.jpg"), split=None))
    assert main(["data", "import", *map(str, folder.rglob("*.jsonl")), "--out", str(folder / "out")]) == 0
    assert [len(Dataset(folder / "out").split(name)) for name in ("train", "val")] == [2, 2]


def test_a_coco_box_with_one_empty_polygon_has_no_outline(folder):
    box = {"id": 1, "image_id": 1, "category_id": 1, "bbox": [10, 10, 20, 20], "segmentation": [[]]}
    photo = {"id": 1, "file_name": "1.jpg", "width": 60, "height": 40}
    document = {"images": [photo], "annotations": [box], "categories": [{"id": 1, "name": "cup"}]}
    (folder / "a.json").write_text(json.dumps(document))
    code, out = run_import(folder / "a.json")
    assert code == 0
    assert [(target.box, target.mask) for target in Dataset(out).load([0])[0].targets] == [((10, 10, 30, 30), None)]
