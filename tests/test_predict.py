"""`predict` and `Segmenter`, on photos as people save them."""

import json
import struct
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image, ImageOps
from pycocotools import mask as coco
from support import mixed_samples, printed, write_json

from contour_rl.data import answers, masks
from contour_rl.data.errors import UserError
from contour_rl.data.images import read_photo
from contour_rl.data.scenes import COLOURS
from contour_rl.data.store import Dataset
from contour_rl.policy import Segmenter, decoder
from contour_rl.policy.inference import predict
from contour_rl.scripts.cli import main

SAMPLE = mixed_samples()[2]
"""One target, on a photo that is not square."""
PHOTO = SAMPLE.photo.decode()


@pytest.fixture(scope="module")
def segmenter():
    return Segmenter.from_pretrained("tiny")


def test_a_path_a_picture_and_an_array_give_what_evaluation_scores(segmenter, tmp_path):
    PHOTO.save(tmp_path / "é 1.png")
    (expected,) = predict(segmenter.policy, [SAMPLE])
    assert len(expected.masks) == 1
    for image in (tmp_path / "é 1.png", str(tmp_path / "é 1.png"), PHOTO, np.array(PHOTO)):
        found = segmenter.predict(image, SAMPLE.expression)
        assert found.rles == expected.masks
        np.testing.assert_allclose(found.boxes, expected.boxes * (150, 100, 150, 100))
    assert found.masks.shape == (1, 100, 150)
    assert (found.mask == found.masks[0]).all()
    assert masks.from_polygons(found.polygons, 100, 150) == found.rles[0]


def test_several_expressions_share_one_pass_and_give_what_each_gives_alone(segmenter):
    texts = [f"the {colour} one" for colour in COLOURS] * 6 + ["a <box> <|im_end|>"]
    passes = []
    with segmenter.policy.vlim.tower.register_forward_hook(lambda *_: passes.append(1)):
        together = segmenter.predict(PHOTO, texts)
    assert (len(passes), [found.expression for found in together]) == (1, texts)
    assert len({found.mask.sum() for found in together}) > 2
    for found in together[-7:]:
        alone = segmenter.predict(PHOTO, found.expression)
        np.testing.assert_allclose(found.boxes, alone.boxes)
        assert (found.masks != alone.masks).sum() <= 2


def test_the_command_on_a_folder_of_frames(segmenter, tmp_path, capsys):
    (frames := tmp_path / "mes images").mkdir()
    names = ["frame2.png", "frame10.PNG", "frame11.bmp", "frame11.png"]
    for name in [*names, ".hidden.png"]:
        PHOTO.save(frames / name)
    (frames / "notes.txt").write_text("not a photo")
    texts, out = [SAMPLE.expression, "../a/b", "..\\a\\b"], tmp_path / "out"
    records = printed(capsys, "predict", "tiny", frames, *texts, "--out", out)["predictions"]
    assert [(r["image"], r["expression"]) for r in records] == [(str(frames / n), t) for n in names for t in texts]
    assert [path.name for path, _ in segmenter.predict_folder(frames, texts[0])] == names
    assert (sorted(tmp_path.iterdir()), len(list(out.iterdir()))) == ([frames, out], 3)

    folder, first = out / SAMPLE.expression.replace(" ", "-"), records[0]
    assert {len(list((folder / kind).iterdir())) for kind in ("json", "masks", "overlays", "steps")} == {4}
    assert json.loads((folder / "json/frame2.json").read_text()) == first
    dense = coco.decode(first["masks"][0])
    assert (np.array(Image.open(folder / "masks/frame2.png")) == dense).all()
    assert (coco.decode(coco.frPyObjects(first["polygons"], 100, 150))[..., 0] != dense).sum() <= 3
    change = np.abs(np.array(Image.open(folder / "overlays/frame2.jpg"), float) - PHOTO).mean(axis=2)
    assert change[dense > 0].mean() > 5 * change[dense == 0].mean()


def test_a_bad_frame_is_named_and_the_rest_are_done(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for name in "abc":
        PHOTO.save(tmp_path / f"{name}.jpg")
    (tmp_path / "b.jpg").write_bytes((tmp_path / "b.jpg").read_bytes()[:900])
    for number in (1, 2):
        assert main(["predict", "tiny", ".", "the one"]) == 1
        assert "error: b.jpg can't be read" in capsys.readouterr().err
        assert {path.name for path in tmp_path.glob(f"runs/predict-{number}/the-one/masks/*")} == {"a.png", "c.png"}


def test_bad_input_is_refused(segmenter):
    for image, text, message in (
        (PHOTO, " ", "is empty"),
        (PHOTO, "a" * 1001, "limit is 1,000"),
        (PHOTO, "caf\udce9", "not valid Unicode"),
        ("nowhere.jpg", "a", "nowhere.jpg can't be read"),
        (np.zeros((3, 40, 60)), "a", "must be uint8"),
    ):
        with pytest.raises(UserError, match=message):
            segmenter.predict(image, text)


def test_a_full_answer_says_that_there_may_be_more(segmenter, monkeypatch, tmp_path, capsys):
    full = answers.from_boxes(np.linspace(0, 0.8, 16)[:, None] + [0, 0, 0.2, 0.2])
    monkeypatch.setattr(decoder, "greedy", lambda vlim, queries: vlim([replace(q, answers=[full]) for q in queries]))
    with pytest.warns(UserWarning, match="at most 16 objects"):
        assert segmenter.predict(PHOTO, "everything").at_limit
    PHOTO.save(tmp_path / "a.png")
    assert main(["predict", "tiny", str(tmp_path / "a.png"), "everything", "--json"]) == 0
    said = capsys.readouterr()
    assert json.loads(said.out)["predictions"][0]["at_limit"]
    assert "a.png: 'everything': an answer holds at most 16 objects" in said.err


GREY = PHOTO.convert("L")
CLEAR = Image.fromarray(np.dstack([np.array(PHOTO), np.arange(150)[None].repeat(100, 0) // 75 * 255]).astype(np.uint8))
ON_WHITE = Image.fromarray(np.where(np.array(CLEAR)[..., 3:], PHOTO, 255).astype(np.uint8))
MODES = {
    "grey.jpg": (GREY, GREY),
    "cmyk.jpg": (PHOTO.convert("CMYK"), PHOTO),
    "cmyk.tif": (PHOTO.convert("CMYK"), PHOTO),
    "palette.gif": (PHOTO.quantize(), PHOTO.quantize()),
    "alpha.png": (CLEAR, ON_WHITE),
    "grey alpha.png": (CLEAR.convert("LA"), ON_WHITE.convert("L")),
    **{f"16 bits.{kind}": (Image.fromarray(np.array(GREY, np.uint16) * 257), GREY) for kind in ("png", "tif", "pgm")},
    "float-levels.tif": (GREY.convert("F"), GREY),
    "float.tif": (Image.fromarray(np.array(GREY, np.float32) / 255), GREY),
}


def import_one(folder, name, instances=()):
    write_json(
        folder / "a.jsonl", {"image": name, "expression": SAMPLE.expression, "split": "val", "instances": instances}
    )
    assert main(["data", "import", str(folder / "a.jsonl"), "--out", str(folder / "data")]) == 0
    return Dataset(folder / "data").load([0])[0]


@pytest.mark.parametrize("name", MODES)
def test_every_kind_of_photo_looks_as_a_viewer_shows_it(tmp_path, name):
    saved, shown = MODES[name]
    saved.save(tmp_path / name, **{"quality": 98} if name.endswith("jpg") else {})
    for image in (read_photo(tmp_path / name), import_one(tmp_path, name).photo.decode()):
        assert np.abs(np.array(image, float) - shown.convert("RGB")).mean() < 3


def save_turned(path, orientation):
    """A file that is displayed as PHOTO."""
    exif, turned = Image.Exif(), PHOTO.copy()
    turned.getexif()[274] = {6: 8, 8: 6}.get(orientation, orientation)
    exif[274] = orientation
    stored = Image.fromarray(np.array(ImageOps.exif_transpose(turned)))
    stored.save(
        path,
        exif=exif,
        **{".jpg": {"quality": 100, "subsampling": 0}, ".webp": {"lossless": True}}.get(path.suffix, {}),
    )
    return stored


def is_aligned(sample, image=PHOTO):
    return np.abs(np.array(sample.photo.decode(), float) - image).mean() < 2


@pytest.mark.parametrize(
    ("name", "orientation"), [*(("a.jpg", n) for n in range(2, 9)), ("a.png", 6), ("a.tif", 8), ("a.webp", 6)]
)
def test_a_rotated_photo_stays_aligned_with_its_mask_everywhere(segmenter, tmp_path, capsys, name, orientation):
    save_turned(tmp_path / name, orientation)
    upright = segmenter.predict(PHOTO, SAMPLE.expression)
    Image.fromarray(upright.mask).save(tmp_path / "mask.png")
    assert is_aligned(import_one(tmp_path, name, [{"mask": "mask.png"}]))
    assert printed(capsys, "eval", "tiny", tmp_path / "data", "--split", "val")["giou"] > 90
    for image in (tmp_path / name, Image.open(tmp_path / name)):
        assert masks.iou(segmenter.predict(image, SAMPLE.expression).rles, upright.rles).item() > 0.9
    printed(capsys, "predict", "tiny", tmp_path / name, SAMPLE.expression, "--out", tmp_path / "out")
    (overlay,) = tmp_path.glob("out/*/overlays/*")
    assert np.median(np.abs(np.array(Image.open(overlay), float) - PHOTO)) < 5


@pytest.mark.parametrize("form", ["coco as stored", "coco as displayed", "labelme"])
def test_each_format_takes_a_rotated_photo_in_its_own_frame(tmp_path, form):
    stored = save_turned(tmp_path / "a.jpg", 6)
    frame, corners = stored if form == "coco as stored" else PHOTO, [[5, 5], [30, 5], [30, 20]]
    content = {
        "images": [{"id": 1, "file_name": "a.jpg", "width": frame.width, "height": frame.height}],
        "annotations": [{"id": 1, "image_id": 1, "category_id": 1, "segmentation": [np.ravel(corners).tolist()]}],
        "categories": [{"id": 1, "name": "cup"}],
    }
    if form == "labelme":
        content = {"imagePath": "a.jpg", "shapes": [{"label": "cup", "points": corners, "shape_type": "polygon"}]}
    assert main(["data", "import", str(write_json(tmp_path / "a.json", content)), "--out", str(tmp_path / "data")]) == 0
    (sample,) = Dataset(tmp_path / "data").load([0])
    assert is_aligned(sample, frame)
    assert sample.masks[0]["size"] == [frame.height, frame.width]


def test_a_tag_that_the_camera_got_wrong_does_no_harm(tmp_path):
    turn, resolution = struct.pack("<HHII", 274, 3, 1, 6), struct.pack("<HHI4s", 282, 2, 3, b"72")
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + turn + resolution + bytes(4)
    PHOTO.rotate(90, expand=True).save(tmp_path / "a.jpg", exif=exif, quality=100, subsampling=0)
    assert is_aligned(import_one(tmp_path, "a.jpg"))
    assert read_photo(read_photo(tmp_path / "a.jpg")).size == PHOTO.size
