"""`eval` and `score`, against a plain dense computation of every metric."""

import json
import pickle
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image
from pycocotools import mask as coco
from pycocotools.coco import COCO
from scipy.ndimage import binary_erosion
from support import mixed_samples, printed, run, sample_of

from contour_rl.data import masks
from contour_rl.data.records import Prediction
from contour_rl.data.store import Dataset, write_dataset
from contour_rl.evaluation.metrics import judge
from contour_rl.evaluation.report import Report
from contour_rl.scripts.cli import main


def iou(a, b):
    return (a & b).sum() / max(1, (a | b).sum())


def rim(dense):
    depth = max(1, round(0.02 * np.hypot(*dense.shape)))
    return dense & ~binary_erosion(np.pad(dense, 1), np.ones((3, 3)), iterations=depth)[1:-1, 1:-1]


def filled_box(dense):
    (rows, columns), box = dense.nonzero(), np.zeros_like(dense)
    box[rows.min() : rows.max() + 1, columns.min() : columns.max() + 1] = True
    return box


def matches(close):
    """The largest one-to-one matching, by trying every way."""
    rest = [matches(np.delete(close[1:], j, axis=1)) + 1 for j in np.flatnonzero(close[0])] if close.size else []
    return max([*rest, matches(close[1:])]) if close.size else 0


def dense_metrics(cases):
    """A case is the true masks and the predicted ones, each [instances, height, width]."""
    rows = [
        {
            "n": len(truth),
            "m": len(found),
            "i": (truth.any(0) & found.any(0)).sum(),
            "u": (truth.any(0) | found.any(0)).sum(),
            "rim": iou(rim(truth.any(0)), rim(found.any(0))),
            "tp": matches(np.array([[iou(a, b) >= 0.5 for b in truth] for a in found])),
            "box": len(truth) == len(found) == 1 and iou(filled_box(truth[0]), filled_box(found[0])) > 0.5,
        }
        for truth, found in cases
    ]
    n, m, i, u, rims, tp, box = (np.array([row[key] for row in rows]) for key in rows[0])
    ious, some = np.where(n > 0, i / np.maximum(u, 1), m == 0), n > 0
    shares = {"giou": ious, "n_acc": m[~some] == 0, "t_acc": m[some] > 0, "refusal_floor": ~some}
    shares |= {f"pr{level}": ious[some] >= level / 100 for level in (50, 60, 70, 80, 90)}
    shares |= {"boundary_iou": rims[some], "box_prec50": box[n == 1]}
    f1 = 2 * tp.sum() / (2 * tp.sum() + (m - tp).sum() + (n - tp).sum())
    totals = {"samples": len(rows), "ciou": 100 * i.sum() / u.sum(), "instance_f1": 100 * f1}
    return totals | {key: 100 * values.mean() if len(values) else None for key, values in shares.items()}


def spoiled(truth, rng):
    """Shifted, with instances lost, doubled and made up."""
    made_up = np.zeros((1, *truth.shape[1:]), bool)
    made_up[0, 5:40, 10:30] = True
    found = np.concatenate([truth, truth[:1], made_up])[
        rng.random(len(truth) + len(truth[:1]) + 1) < [*[0.85] * len(truth), *[0.15] * len(truth[:1]), 0.25]
    ]
    return np.roll(found, rng.integers(0, truth.shape[1] // 25, 2), axis=(1, 2))


def check_score(capsys, folder, dataset, split, truths):
    rng = np.random.default_rng(0)
    cases = {key: (truth, spoiled(truth, rng)) for key, truth in truths.items()}
    lines = [
        {"id": key, "masks": [masks.to_json(masks.encode(one)) for one in found]} for key, (_, found) in cases.items()
    ]
    (folder / "theirs.jsonl").write_bytes("\r\n".join(map(json.dumps, lines[::-1])).encode("utf-8-sig"))
    expected = dense_metrics(cases.values())
    assert 20 < expected["giou"] < 90
    assert printed(capsys, "score", folder / "theirs.jsonl", dataset, "--split", split) == pytest.approx(
        expected, abs=1e-9
    )


def stacked(denses, height, width):
    return np.array(list(denses), bool).reshape(-1, height, width)


def test_every_metric_equals_a_dense_computation(scenes, tmp_path, capsys):
    dataset = Dataset(scenes)
    truths = {s.id: stacked(map(coco.decode, s.masks), 112, 112) for s in dataset.load(dataset.split("train"))}
    check_score(capsys, tmp_path, scenes, "train", truths)


@pytest.mark.parametrize(
    ("refs", "split"),
    [("refer/refcocog/refs(umd).p", "refcocog/val"), ("grefcoco-format/grefs(unc).json", "grefcoco/val")],
)
def test_on_real_files_too_with_the_masks_that_pycocotools_draws(real_data, tmp_path, capsys, refs, split):
    file, (name, part) = real_data / refs, split.split("/")
    assert main(["data", "import", str(file.parent), "--out", str(tmp_path / "data")]) == 0
    instances, truths = COCO(file.with_name("instances.json")), {}
    for ref in (json.loads if file.suffix == ".json" else pickle.loads)(file.read_bytes()):
        if ref["split"] == part:
            own, image = (
                [instances.anns[key] for key in np.ravel(ref["ann_id"]) if key != -1],
                instances.imgs[ref["image_id"]],
            )
            truth = stacked(
                (instances.annToMask(one) for one in own if not one["iscrowd"]), image["height"], image["width"]
            )
            truths |= {f"{name}/{sentence['sent_id']}": truth for sentence in ref["sentences"]}
    check_score(capsys, tmp_path, tmp_path / "data", split, truths)


@pytest.fixture(scope="module")
def splits(scenes, tmp_path_factory):
    """Two evaluation splits that share photos, and more batches than workers."""
    samples, folder = [*Dataset(scenes).load(range(160)), *mixed_samples()], tmp_path_factory.mktemp("splits") / "data"
    photos = {}
    for number, sample in enumerate(samples):
        photos.setdefault(sample.photo.id, []).append(
            replace(sample, id=str(number), split=("a+/val", "b/test", "b/train")[number % 3])
        )
    write_dataset(folder, photos.values())
    return folder


def test_eval_writes_predictions_that_score_the_same_whatever_the_number_of_workers(
    splits, tmp_path, capsys, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    ours = printed(capsys, "eval", "tiny", splits)
    assert (list(ours), list(tmp_path.iterdir())) == (["a+/val", "b/test"], [])
    assert (
        "The floor is the gIoU of always refusing"
        in run("eval", "tiny", splits, "--split", "all", "--workers", 2).stdout
    )
    out = tmp_path / "runs/eval-1"
    written = json.loads((out / "metrics.json").read_text())["splits"]
    for split, metrics in written.items():
        assert metrics == pytest.approx(ours[split], abs=0.02)
        assert printed(capsys, "score", out / "predictions.jsonl", splits, "--split", split) == pytest.approx(metrics)
    assert [Image.open(out / name).width > 1000 for name in ("worst-a+-val.png", "worst-b-test.png")] == [True, True]
    assert main(["eval", "tiny", str(splits), "--out", str(out)]) == 1
    assert "already exists" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("lines", "split", "cause"),
    [
        (['{"id": 0, "masks": []}'], "val", "has no split 'val'; it has a+/val, b/test, b/train"),
        (['{"id": 0, "masks": []}'], "a+/val", "theirs.jsonl has no line for the id 3"),
        (['{"id": 0, "masks": []}'] * 2, "a+/val", "line 2: the id 0 is used twice"),
        (['{"id": 0}'], "a+/val", "line 1: masks: Field required"),
        (['{"id": 0, "masks": [{"size": [9, 9], "counts": [81]}]}'], "a+/val", "line 1: an RLE's size is [9, 9]"),
        (['{"id": 0, "masks": [{"size": [112, 112], "counts": "é"}]}'], "a+/val", "line 1: an RLE's counts must be"),
    ],
)
def test_bad_predictions_get_one_line(splits, tmp_path, capsys, lines, split, cause):
    (tmp_path / "theirs.jsonl").write_text("\n".join(lines), encoding="utf-8")
    assert (
        main(["score", str(tmp_path / "theirs.jsonl"), str(splits), "--split", split, "--out", str(tmp_path / "out")])
        == 1
    )
    (message,) = capsys.readouterr().err.splitlines()
    assert cause in message
    assert not (tmp_path / "out").exists()


def test_more_targets_than_an_answer_holds_are_never_cut_short(tmp_path, capsys):
    cells = np.eye(20, dtype=bool).reshape(20, 4, 5)
    write_dataset(tmp_path / "data", [[sample_of([np.kron(cell, np.pad(np.ones((16, 16)), 4)) for cell in cells])]])
    printed(capsys, "eval", "tiny", tmp_path / "data", "--true-boxes", "--out", tmp_path / "out")
    assert len(json.loads((tmp_path / "out/predictions.jsonl").read_text())["masks"]) == 20
    assert main(["eval", "tiny", str(tmp_path / "data"), "--json"]) == 0
    assert "1 expressions have more targets than the 16" in capsys.readouterr().err


def test_the_gallery_has_the_worst_cases_and_only_a_whole_split_meets_the_paper():
    report, truth = Report(["grefcoco/val"]), np.ones((1, 100), bool)
    sample = replace(sample_of([truth]), split="grefcoco/val")
    for share in np.random.default_rng(0).permutation(100):
        found = Prediction(np.zeros((0, 4)), [masks.encode(np.arange(100)[None] < share)], [])
        report.add(sample, found, outcome := judge(sample, found))
    assert [iou for *_, iou in report.worst("grefcoco/val")] == pytest.approx(np.arange(18) / 100)
    assert report.beside_the_paper() == []
    for _ in range(14_229 - 100):
        report.add(sample, found, outcome)
    figure, protocol = report.beside_the_paper()
    assert ("83.5" in figure, "leave out every photo" in protocol) == (True, True)
