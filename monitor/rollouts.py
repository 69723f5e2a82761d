"""The log of rollouts: Parquet files with a row a rollout, of which the newest are kept."""

import re
import time
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from contour_rl.data import answers
from contour_rl.data.folders import delete, sizes_in, write_whole
from contour_rl.data.records import Contours, Group, Rollout, Score
from contour_rl.data.s3 import Place
from contour_rl.data.sample import Sample
from contour_rl.data.store import Dataset

LISTS = pa.list_(pa.list_(pa.float32()))
SCHEMA = pa.schema(
    {
        **dict.fromkeys(("step", "slot", "rollout", "version", "sample"), pa.int32()),
        **dict.fromkeys(("id", "expression"), pa.string()),
        "injected": pa.bool_(),
        "targets": pa.int32(),
        "reward": pa.float64(),
        "terms": pa.map_(pa.string(), pa.float64()),
        "credits": pa.list_(pa.float64()),
        **dict.fromkeys(("plan", "boxes", "contours", "sampled_contours"), LISTS),
    }
)
FILE_SECONDS = 15
Row = dict[str, Any]


def to_table(step: int, scored: Iterable[tuple[int, Group, Score]], labels: Sequence[str]) -> pa.Table:
    """From each group's slot, the group and its score. Coordinates become pixels."""
    rows = []
    for slot, group, score in scored:
        sample, ends = group.sample, (2 * group.contours.vertex_counts).tolist()
        size, plan = np.array(sample.scale[:2], np.float32), list(score.plan.astype(np.float32))
        calm, sampled = (
            [ring.ravel()[:end] for ring, end in zip(rings * size, ends, strict=True)]
            for rings in (group.contours.calm, group.contours.sampled)
        )
        for index, (rollout, span) in enumerate(zip(group.rollouts, group.spans, strict=True)):
            boxes = list((answers.to_boxes(rollout.answer) * sample.scale).astype(np.float32))
            place = step, slot, index, group.version, sample.number, sample.id, sample.expression
            terms = list(zip(labels, score.terms[index].tolist(), strict=True))
            scores = score.rewards[index], terms, score.credits[span], plan[span]
            rows.append((*place, rollout.injected, len(sample.targets), *scores, boxes, calm[span], sampled[span]))
    return pa.table(list(map(list, zip(*rows, strict=True))), schema=SCHEMA) if rows else SCHEMA.empty_table()


def by_group(table: pa.Table) -> list[list[Row]]:
    return [list(rows) for _, rows in groupby(table.to_pylist(), key=lambda row: (row["step"], row["slot"]))]


def to_groups(logged: Sequence[Sequence[Row]], dataset: Dataset) -> list[Group]:
    """With all that a reward reads, and nothing that a learner needs."""
    return list(map(_to_group, logged, dataset.load(rows[0]["sample"] for rows in logged)))


def _to_group(rows: Sequence[Row], sample: Sample) -> Group:
    boxes = (np.reshape(row["boxes"], (-1, 4)) / sample.scale for row in rows)
    calm, sampled = (
        [np.reshape(ring, (-1, 2)) / sample.scale[:2] for row in rows for ring in row[column]]
        for column in ("contours", "sampled_contours")
    )
    return made_of(sample, list(boxes), calm, sampled, [row["injected"] for row in rows])


def made_of(
    sample: Sample,
    boxes: Sequence[np.ndarray],
    calm: list[np.ndarray],
    sampled: list[np.ndarray],
    injected: Sequence[bool],
) -> Group:
    """`boxes` are by rollout and the rings by instance, all in fractions of the photo."""
    counts = np.array([len(ring) for ring in calm], int)
    longest, none = counts.max(initial=2), np.zeros(0)
    first, second = (
        np.reshape([np.resize(ring, (longest, 2)) for ring in rings], (-1, longest, 2)) for rings in (calm, sampled)
    )
    rollouts = [Rollout(answers.from_boxes(own), none, none, flag) for own, flag in zip(boxes, injected, strict=True)]
    return Group(
        sample, 0, rollouts, replace(Contours.empty(0, 0, 0, 0), vertex_counts=counts, calm=first, sampled=second)
    )


def read_newest(folder: Place, groups: int) -> list[list[Row]]:
    found: list[list[Row]] = []
    for name in reversed(_files(folder)):
        if len(found) < groups:
            found = by_group(pq.read_table(pa.BufferReader((folder / name).read_bytes()))) + found
    return found[-groups:]


class RolloutLog:
    def __init__(self, folder: Place, resumed_step: int, max_bytes: float) -> None:
        """Forget the steps after `resumed_step`. No file spans a checkpoint."""
        self._folder, self._max_bytes, self._sizes = folder, max_bytes, _files(folder)
        self._tables: list[pa.Table] = []
        self._flushed = time.monotonic()
        for name in [name for name in self._sizes if name >= _name(resumed_step + 1)]:
            self._drop(name)

    def write(self, table: pa.Table) -> None:
        if len(table) and self._max_bytes:
            self._tables.append(table)
        full = sum(own.nbytes for own in self._tables) > self._max_bytes / 4
        if full or time.monotonic() - self._flushed > FILE_SECONDS:
            self.flush()

    def flush(self) -> None:
        self._flushed = time.monotonic()
        if not self._tables:
            return
        table, self._tables = pa.concat_tables(self._tables), []
        pq.write_table(table, file := pa.BufferOutputStream(), use_dictionary=False, compression="none")
        name, content = _name(table["step"][0].as_py()), file.getvalue().to_pybytes()
        write_whole(self._folder / name, content)
        self._sizes[name] = len(content)
        while sum(self._sizes.values()) > self._max_bytes and len(self._sizes) > 1:
            self._drop(next(iter(self._sizes)))

    def _drop(self, name: str) -> None:
        delete(self._folder / name)
        del self._sizes[name]


def _files(folder: Place) -> dict[str, int]:
    """The log's own, with their sizes, oldest first."""
    return {
        name: size for name, size in sorted(sizes_in(folder).items()) if re.fullmatch(r"from-step-\d+\.parquet", name)
    }


def _name(first_step: int) -> str:
    return f"from-step-{first_step:09}.parquet"
