"""The Parquet store: a row for each photo, with its objects and the expressions that refer to them."""

import json
import threading
import zlib
from collections.abc import Iterable, Sequence
from functools import lru_cache, partial
from itertools import islice, starmap
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from contour_rl.data.errors import UserError
from contour_rl.data.folders import Format, digest, staged
from contour_rl.data.masks import Rle
from contour_rl.data.s3 import Place, S3Path
from contour_rl.data.sample import Photo, Sample, Target

FORMAT = Format("data set", "dataset.json", version=2)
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
        "crowds": pa.int32(),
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
        "origin": pa.string(),
        "objects": pa.list_(OBJECT),
        "expressions": pa.list_(EXPRESSION),
    }
)


def is_training(split: str) -> bool:
    return split.rpartition("/")[2] == "train"


def set_of(split: str) -> str:
    """What stands before the slash. A split with none is a set of its own."""
    return split.rpartition("/")[0] or split


def write_dataset(folder: Place, photos: Iterable[Sequence[Sample]]) -> None:
    """Store `photos`, each given as all of its samples. Memory holds one row group at a time."""
    rows = map(_to_row, photos)
    with staged(folder, FORMAT.manifest, replace=False) as draft:
        with pq.ParquetWriter(draft / TABLE, SCHEMA, use_dictionary=False, write_statistics=False) as writer:
            while batch := list(islice(rows, PHOTOS_PER_ROW_GROUP)):
                writer.write_table(pa.Table.from_pylist(batch, SCHEMA))
        FORMAT.write(draft, digest=digest([draft / TABLE]))


class Dataset:
    """Samples are numbered in stored order. Only a few numbers for each stay in memory."""

    def __init__(self, folder: Place) -> None:
        self.digest: str = FORMAT.read(folder)["digest"]
        self.folder = folder
        local = folder.cached([TABLE]) if isinstance(folder, S3Path) else folder
        self._reading = threading.Lock()
        try:
            self._file = pq.ParquetFile(local / TABLE)
        except (OSError, pa.ArrowException) as error:
            raise UserError(f"{folder / TABLE} can't be read: {error}") from None
        fields = [f"expressions.list.element.{name}" for name in ("split", "targets", "masked", "crowds")]
        codes: dict[str, int] = {}
        batches = self._file.iter_batches(256, columns=["id", "origin", *fields], use_threads=False)
        parts = zip(*(_index(batch, codes) for batch in batches), strict=True)
        pictures, counts, self.split_of, self.target_counts, self.masked, self.crowds = map(np.concatenate, parts)
        self.splits = list(codes)
        self.photo_of = np.arange(len(counts), dtype=np.int32).repeat(counts)
        self.picture_of_photo: np.ndarray = pictures
        """A hash that copies of one picture share."""
        self._first_sample = counts.cumsum() - counts
        self._row_group = lru_cache(maxsize=1)(partial(self._file.read_row_group, use_threads=False))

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
                with self._reading:
                    table = self._row_group(group)
                photos[photo] = _from_row(table.slice(row, 1).to_pylist()[0], int(self._first_sample[photo]))
            samples.append(photos[photo][number - self._first_sample[photo]])
        return samples


def _index(batch: pa.RecordBatch, codes: dict[str, int]) -> tuple[np.ndarray, ...]:
    """Two columns by photo, and four by sample. `codes` numbers the splits as they come."""
    names = [name.encode() for name in pc.coalesce(batch["origin"], batch["id"]).to_pylist()]
    expressions = batch["expressions"].flatten()
    splits = expressions.field("split").dictionary_encode()
    numbered = np.array([codes.setdefault(name, len(codes)) for name in splits.dictionary.to_pylist()], np.int32)
    return (
        np.array([zlib.crc32(name) << 32 | zlib.crc32(name[::-1]) for name in names], np.uint64),
        np.array(pc.list_value_length(batch["expressions"])),
        numbered[splits.indices.to_numpy()],
        np.array(pc.list_value_length(expressions.field("targets"))),
        np.array(expressions.field("masked")),
        np.array(expressions.field("crowds")),
    )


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
            "crowds": sample.crowds,
            "extra": json.dumps(sample.extra),
        }
        for sample in samples
    ]
    stored = [{"box": box, "counts": counts} for box, counts in objects]
    return {**vars(samples[0].photo), "objects": stored, "expressions": expressions}


def _from_row(row: dict[str, Any], first: int) -> list[Sample]:
    objects, expressions = row.pop("objects"), row.pop("expressions")
    photo = Photo(**row)
    size = [photo.height, photo.width]
    targets = [Target(tuple(o["box"]), o["counts"] and Rle(size=size, counts=o["counts"])) for o in objects]

    def sample(number: int, fields: dict[str, Any]) -> Sample:
        own, extra = tuple(targets[index] for index in fields["targets"]), json.loads(fields["extra"])
        return Sample(fields["id"], photo, fields["text"], fields["split"], own, extra, fields["crowds"], number)

    return list(starmap(sample, enumerate(expressions, first)))
