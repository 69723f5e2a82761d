"""The commands eval and score."""

import json
import tempfile
from collections.abc import Sequence
from contextlib import closing
from itertools import chain
from pathlib import Path

import numpy as np

from contour_rl.data.errors import UserError
from contour_rl.data.folders import require_vacant, staged
from contour_rl.data.s3 import Place
from contour_rl.data.store import Dataset, is_training
from contour_rl.evaluation.batches import batches
from contour_rl.evaluation.metrics import judge
from contour_rl.evaluation.predictions import PredictionFile, to_line
from contour_rl.evaluation.report import Report
from contour_rl.monitor.pictures import worst_sheet
from contour_rl.monitor.terminal import print_line, say, track
from contour_rl.policy import names
from contour_rl.policy.manifest import require_head
from contour_rl.scripts.outputs import file_name, new_folder, shown
from contour_rl.scripts.tables import print_metrics, print_splits

ALL = "all"


def evaluate(
    checkpoint: str,
    dataset: Place,
    split: Sequence[str],
    true_boxes: bool,
    workers: int | None,
    cluster: str | None,
    out: Place | None,
    as_json: bool,
) -> None:
    from contour_rl.cluster import evaluation

    require_head(checkpoint, dataset, contours_for="--true-boxes" if true_boxes else "")
    data = Dataset(dataset)
    splits, numbers = _select(data, split)
    _require_usable(out)
    report, lines = Report(splits), []
    with closing(
        evaluation.evaluate(names.absolute(checkpoint), batches(data, numbers), true_boxes, workers, cluster)
    ) as found:
        for sample, prediction, outcome in track(found, "Evaluating", len(numbers)):
            report.add(sample, prediction, outcome)
            lines.append(to_line(sample, prediction))
    notes = [] if true_boxes else report.beyond_the_grammar() + report.beside_the_paper()
    _present(report, split, notes, as_json)
    if out or not as_json:
        _write(
            out or new_folder("eval"),
            report,
            {"checkpoint": checkpoint, "dataset": str(dataset), "true_boxes": true_boxes},
            lines,
        )


def score(predictions: Path, dataset: Place, split: Sequence[str], out: Place | None, as_json: bool) -> None:
    data = Dataset(dataset)
    splits, numbers = _select(data, split)
    _require_usable(out)
    report, given = Report(splits), PredictionFile(predictions)
    for sample in track(chain.from_iterable(batches(data, numbers)), "Scoring", len(numbers)):
        prediction = given.take(sample)
        report.add(sample, prediction, judge(sample, prediction))
    notes = report.beside_the_paper()
    if given.unused:
        notes.append(f"Not scored, as their ids are not in {', '.join(splits)}: {len(given.unused):,} predictions.")
    if given.blank:
        notes.append(f'{given.blank:,} predictions have only empty masks. Only "masks": [] says "no target".')
    _present(report, split, notes, as_json)
    if out or not as_json:
        _write(out or new_folder("score"), report, {"predictions": str(predictions), "dataset": str(dataset)})


def _select(data: Dataset, asked: Sequence[str]) -> tuple[list[str], np.ndarray]:
    """The splits, and their samples in stored order, so that a photo in several splits is seen once."""
    splits = list(dict.fromkeys(asked))
    if not asked or (splits == [ALL] and ALL not in data.splits):
        splits = sorted(split for split in data.splits if not is_training(split))
    if not splits:
        raise UserError(f"{data.folder} has only training splits: name one with --split, such as {data.splits[0]}")
    numbers = [data.split(split) for split in splits]
    for split, own in zip(splits, numbers, strict=True):
        if unmasked := int((~data.masked[own]).sum()):
            raise UserError(f"{unmasked} expressions in {split} have a box but no mask, and the metrics need masks")
    return splits, np.sort(np.concatenate(numbers))


def _require_usable(out: Place | None) -> None:
    """Before the work, not after it."""
    if out:
        require_vacant(out)
    if isinstance(out, Path):
        out.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryDirectory(dir=out.parent).cleanup()


def _present(report: Report, asked: Sequence[str], notes: Sequence[str], as_json: bool) -> None:
    metrics = report.metrics()
    if as_json:
        print(json.dumps(metrics[asked[0]] if len(asked) == 1 and asked[0] in metrics else metrics))
    else:
        (print_metrics if len(metrics) == 1 else print_splits)(metrics)
    for note in notes:
        (say if as_json else print_line)(note)


def _write(out: Place, report: Report, about: dict[str, object], predictions: Sequence[str] = ()) -> None:
    metrics = report.metrics()
    with staged(out, "metrics.json", replace=False) as draft:
        (draft / "metrics.json").write_text(json.dumps({**about, "splits": metrics}, indent=2) + "\n", encoding="utf-8")
        if predictions:
            (draft / "predictions.jsonl").write_text("".join(predictions), encoding="utf-8")
        for split in metrics:
            worst_sheet(report.worst(split)).save(draft / f"worst-{file_name(split, '/')}.png")
    say(f"Wrote {'the predictions, ' * bool(predictions)}the metrics and the worst cases to {shown(out)}")
