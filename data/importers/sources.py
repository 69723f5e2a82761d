"""Recognising sources, and gathering their expressions by photo."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from contour_rl.data.errors import UserError
from contour_rl.data.importers.entry import Entry, PhotoFile
from contour_rl.data.importers.jsonl import read_jsonl
from contour_rl.data.importers.refer import REFS, find_refs, read_refer
from contour_rl.data.sample import Sample


def read_sources(sources: Sequence[Path], images: Path | None = None) -> Iterator[Entry]:
    seen: set[str] = set()
    for source in sources:
        before = len(seen)
        for entry in _read(source, images, id_prefix=f"{source}:" if len(sources) > 1 else ""):
            if entry.id in seen:
                raise UserError(f"{source}: the id {entry.id} is used twice")
            seen.add(entry.id)
            yield entry
        if len(seen) == before:
            raise UserError(f"{source} has no expressions")


def by_photo(entries: Iterable[Entry]) -> Iterator[list[Sample]]:
    """Read all the entries, then give one photo's samples at a time."""
    gathered: dict[PhotoFile, list[Entry]] = defaultdict(list)
    for entry in entries:
        gathered[entry.photo].append(entry)
    for file, own in gathered.items():
        photo = file.read()
        yield [Sample(e.id, photo, e.expression, e.split, e.targets, e.extra) for e in own]


def _read(source: Path, images: Path | None, id_prefix: str) -> Iterator[Entry]:
    if not source.exists():
        raise UserError(f"{source} does not exist")
    if not source.is_dir():
        return read_jsonl(source, images, id_prefix)
    if refs := find_refs(source):
        return read_refer(refs, images)
    raise UserError(f"{source} has no {' or '.join(REFS)}: give a JSONL file, or a folder in the refer layout")
