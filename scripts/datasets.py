"""The commands data import, data generate and data show."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from contour_rl.data.errors import UserError
from contour_rl.data.generate import write_scenes
from contour_rl.data.importers.sources import by_photo, read_sources
from contour_rl.data.seeds import stream
from contour_rl.data.store import Dataset, write_dataset
from contour_rl.monitor.pictures import sample_sheet
from contour_rl.monitor.terminal import print_table, say, track

SHEET_SAMPLES = 24


def import_(sources: Sequence[Path], images: Path | None, out: Path) -> None:
    write_dataset(out, by_photo(track(read_sources(sources, images), "Reading annotations")))
    _print_counts(Dataset(out))


def generate(out: Path, **given: int | None) -> None:
    if given["train"] == given["val"] == 0:
        raise UserError("--train and --val are both 0")
    say(f"Generating scenes in {out}")
    write_scenes(out, **{name: value for name, value in given.items() if value is not None})
    _print_counts(Dataset(out))


def show(dataset: Path, out: Path | None) -> None:
    data = Dataset(dataset)
    _print_counts(data)
    out = out or dataset / "sheet.png"
    sample_sheet(data.load(stream("sheet", 0).permutation(len(data))[:SHEET_SAMPLES])).save(out, "PNG")
    print(f"A sheet of samples: {out}")


def _print_counts(dataset: Dataset) -> None:
    rows = []
    for name in sorted(dataset.splits):
        numbers = dataset.split(name)
        by_targets = np.bincount(dataset.target_counts[numbers].clip(max=2), minlength=3)
        counts = (len(np.unique(dataset.photo_of[numbers])), len(numbers), *by_targets)
        rows.append([name, *(f"{count:,}" for count in counts)])
    print_table(["split", "photos", "expressions", "no target", "one", "several"], rows)
