"""The commands data import, data generate and data show."""

from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np

from contour_rl.data.errors import UserError
from contour_rl.data.folders import require_vacant
from contour_rl.data.generate import write_scenes
from contour_rl.data.importers.job import Choices, Job
from contour_rl.data.importers.sources import gather, read_sources, to_samples
from contour_rl.data.s3 import Place
from contour_rl.data.seeds import stream
from contour_rl.data.store import Dataset, write_dataset
from contour_rl.monitor.pictures import sample_sheet
from contour_rl.monitor.terminal import print_line, print_table, say, track

SHEET_SAMPLES = 24


def import_(sources: Sequence[Path], out: Place, **choices: Any) -> None:
    require_vacant(out)
    with closing(Job(sources, Choices(**choices))) as job:
        photos = gather(track(read_sources(job), "Reading expressions"))
    write_dataset(out, map(to_samples, track(photos, "Storing photos", len(photos))))
    _print_counts(Dataset(out))
    for what, count, place in job.skipped():
        print_line(f"Skipped {what}: {count:,}, first at {place}")


def generate(out: Place, **given: int | None) -> None:
    if given["train"] == given["val"] == 0:
        raise UserError("--train and --val are both 0")
    say(f"Generating scenes in {out}")
    write_scenes(out, **{name: value for name, value in given.items() if value is not None})
    _print_counts(Dataset(out))


def show(dataset: Place, out: Path | None) -> None:
    data = Dataset(dataset)
    _print_counts(data)
    out = out or (dataset if isinstance(dataset, Path) else Path()) / "sheet.png"
    sample_sheet(data.load(stream("sheet", 0).permutation(len(data))[:SHEET_SAMPLES])).save(out, "PNG")
    print(f"A sheet of samples: {out}")


def _print_counts(dataset: Dataset) -> None:
    rows = []
    for name in sorted(dataset.splits):
        numbers = dataset.split(name)
        by_targets = np.bincount(dataset.target_counts[numbers].clip(max=2), minlength=3)
        counts = (len(np.unique(dataset.photo_of[numbers])), len(numbers), *by_targets)
        counts += (dataset.target_counts[numbers].sum(),)
        rows.append([name, *(f"{count:,}" for count in counts)])
    print_table(["split", "photos", "expressions", "no target", "one", "several", "instances"], rows)
