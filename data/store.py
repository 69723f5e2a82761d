"""The Parquet store: a row for each photo, with its objects and the expressions that refer to them."""

import json
from collections.abc import Iterable, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from contour_rl.data.errors import UserError
from contour_rl.data.folders import Format, is_vacant, staged
from contour_rl.data.masks import Rle
from contour_rl.data.sample import Photo, Sample, Target

FORMAT = Format("data set", "dataset.json", version=1)
TABLE = "photos.parquet"
PHOTOS_PER_ROW_GROUP = 8
"""Training reads photos at random, and a row group is the least that Parquet can read."""

OBJECT = pa.struct({"box": pa.list_(pa.float64()), "counts": pa.binary()})
EXPRESSION = pa.struct(
    {
        "id": pa.string(),
        "text": pa.string(),
        "split": pa.string(),
        "targets": pa.list_(pa.int32()),
        "masked": pa.bool_(),
        "extra": pa.string(),
    }
)
SCHEMA = pa.schema(
    {
        "id": pa.string(),
        "encoded": pa.binary(),
        "width": pa.int32(),
        "height": pa.int32(),
        "oriented": pa.bool_(),
        "objects": pa.list_(OBJECT),
        "expressions": pa.list_(EXPRESSION),
    }
)


def require_vacant(folder: Path) -> None:
    if not is_vacant(folder):
        raise UserError(f"{folder} already exists: choose another --out, or remove it")


def write_dataset(folder: Path, photos: Iterable[Sequence[Sample]]) -> None:
    """Store `photos`, each given as all of its samples. Memory holds one row group at a time."""
    require_vacant(folder)
    rows = map(_to_row, photos)
    with staged(folder) as draft:
        with pq.ParquetWriter(draft / TABLE, SCHEMA, use_dictionary=False, write_statistics=False) as writer:
            while batch := list(islice(rows, PHOTOS_PER_ROW_GROUP)):
                writer.write_table(pa.Table.from_pylist(batch, SCHEMA))
        FORMAT.write(draft)


class Dataset:
    """Samples are numbered in stored order. Only a few numbers for each stay in memory."""

    def __init__(self, folder: Path) -> None:
        FORMAT.read(folder)
        self.folder = folder
        try:
            self._file = pq.ParquetFile(folder / TABLE)
        except (OSError, pa.ArrowException) as error:
            raise UserError(f"{folder / TABLE} can't be read: {error}") from None
        fields = [f"expressions.list.element.{name}" for name in ("split", "targets", "masked")]
        index = self._file.read(["id", *fields])
        nested = index["expressions"].combine_chunks()
        expressions = nested.flatten()
        splits = expressions.field("split").dictionary_encode()
        self.photo_ids: list[str] = index["id"].to_pylist()
        self.splits: list[str] = splits.dictionary.to_pylist()
        self.split_of: np.ndarray = splits.indices.to_numpy()
        self.photo_of: np.ndarray = pc.list_parent_indices(nested).to_numpy()
        self.target_counts: np.ndarray = pc.list_value_length(expressions.field("targets")).to_numpy()
        self.masked: np.ndarray = expressions.field("masked").to_numpy(zero_copy_only=False)
        self._first_sample: np.ndarray = nested.offsets.to_numpy()

    def __len__(self) -> int:
        return len(self.photo_of)

    def split(self, name: str) -> np.ndarray:
        """The numbers of the samples in one split."""
        if name not in self.splits:
            raise UserError(f"{self.folder} has no split {name!r}; it has {', '.join(sorted(self.splits))}")
        return np.flatnonzero(self.split_of == self.splits.index(name))

    def load(self, numbers: Iterable[int]) -> list[Sample]:
        photos: dict[int, list[Sample]] = {}
        samples = []
        for number in numbers:
            photo = int(self.photo_of[number])
            if photo not in photos:
                group, row = divmod(photo, PHOTOS_PER_ROW_GROUP)
                table = self._file.read_row_group(group, use_threads=False)
                photos[photo] = _from_row(table.slice(row, 1).to_pylist()[0])
            samples.append(photos[photo][number - self._first_sample[photo]])
        return samples


def _to_row(samples: Sequence[Sample]) -> dict[str, Any]:
    objects: dict[tuple[Any, bytes | None], int] = {}

    def number(target: Target) -> int:
        return objects.setdefault((target.box, target.mask["counts"] if target.mask else None), len(objects))

    expressions = [
        {
            "id": sample.id,
            "text": sample.expression,
            "split": sample.split,
            "targets": [number(target) for target in sample.targets],
            "masked": len(sample.masks) == len(sample.targets),
            "extra": json.dumps(sample.extra),
        }
        for sample in samples
    ]
    stored = [{"box": box, "counts": counts} for box, counts in objects]
    return {**vars(samples[0].photo), "objects": stored, "expressions": expressions}


def _from_row(row: dict[str, Any]) -> list[Sample]:
    objects, expressions = row.pop("objects"), row.pop("expressions")
    photo = Photo(**row)
    size = [photo.height, photo.width]
    targets = [Target(tuple(o["box"]), o["counts"] and Rle(size=size, counts=o["counts"])) for o in objects]
    return [
        Sample(e["id"], photo, e["text"], e["split"], tuple(targets[i] for i in e["targets"]), json.loads(e["extra"]))
        for e in expressions
    ]
