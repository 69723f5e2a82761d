"""Recognising sources from their files, and gathering their expressions by photo."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache
from itertools import chain, islice
from pathlib import Path
from typing import Any

from contour_rl.data.errors import UserError
from contour_rl.data.folders import read_json
from contour_rl.data.importers.coco import read_coco
from contour_rl.data.importers.conversations import read_conversation
from contour_rl.data.importers.entry import Entry, PhotoFile
from contour_rl.data.importers.instances import compact_polygons
from contour_rl.data.importers.job import Job
from contour_rl.data.importers.jsonl import read_line
from contour_rl.data.importers.labelme import is_labelme, read_labelme
from contour_rl.data.importers.naming import split_of
from contour_rl.data.importers.refer import GREFS, find_refs, read_refer
from contour_rl.data.jsonlines import parse_record, record_texts
from contour_rl.data.sample import Sample

FILES_IN_A_FOLDER = ("instances*.json", "annotations/instances*.json", "*.coco.json", "*/*.coco.json", "*.jsonl")
ANNOTATIONS = [f"{below}*.{suffix}" for below in ("", "*/", "*/*/") for suffix in ("json", "jsonl")]


def read_sources(job: Job) -> Iterator[Entry]:
    for source in (*job.sources, *job.choices.images):
        if not source.exists():
            raise UserError(f"{source} does not exist")
    seen: set[str] = set()
    for source in job.sources:
        before = len(seen)
        for entry in _read_folder(job, source) if source.is_dir() else _read_file(job, source, len(job.sources) > 1):
            if entry.id in seen:
                raise UserError(f"{source}: the id {entry.id} is used twice")
            seen.add(entry.id)
            yield entry
        if len(seen) == before:
            skipped = "".join(f"; skipped {what}, first at {place}" for what, _, place in job.skipped())
            raise UserError(f"{source} has no expressions{skipped}")


def gather(entries: Iterable[Entry]) -> list[list[Entry]]:
    """The entries of each photo."""
    by_photo: dict[str, list[Entry]] = defaultdict(list)
    for entry in entries:
        by_photo[entry.photo.id].append(entry)
    return list(by_photo.values())


def to_samples(entries: list[Entry]) -> list[Sample]:
    files = list({entry.photo.path: entry.photo for entry in entries}.values())
    photo = next((file for file in files if file.coco_id), files[0]).read()
    return [Sample(e.id, photo, e.expression, e.split, e.targets, e.extra, e.crowds) for e in entries]


def _read_folder(job: Job, folder: Path) -> Iterator[Entry]:
    refs, others = find_refs(folder), _visible(folder, chain.from_iterable(map(folder.glob, ANNOTATIONS)))
    files = refs or _visible(folder, chain.from_iterable(map(folder.glob, FILES_IN_A_FOLDER)))
    if not files and any(map(_is_labelme_file, sheets := _visible(folder, folder.rglob("*.json")))):
        return read_labelme(job, sheets, folder)
    if not files and len(others) == 1:
        files = others
    if not files:
        raise UserError(f"{folder} is not in the refer, COCO or LabelMe layout: name its annotation files")
    for path in others:
        if path not in files and path.parent not in [file.parent for file in refs]:
            job.skip("files that may be annotations, and must be named to be read", str(path))
    return chain.from_iterable(_read_file(job, path, len(files) * len(job.sources) > 1) for path in files)


def _is_labelme_file(path: Path) -> bool:
    with suppress(UserError):
        return is_labelme(read_json(path))
    return False


def _visible(folder: Path, paths: Iterable[Path]) -> list[Path]:
    """Not the likes of macOS's `._a.json` and Jupyter's `.ipynb_checkpoints`."""
    return sorted({path for path in paths if not any(part[0] == "." for part in path.relative_to(folder).parts)})


def _read_file(job: Job, path: Path, several: bool) -> Iterator[Entry]:
    if path.suffix.lower() in (".zip", ".tar", ".gz", ".tgz", ".7z"):
        raise UserError(f"{path} is an archive: unpack it first")
    if path.suffix.lower() in (".xlsx", ".ods", ".docx", ".rtf"):
        raise UserError(f"{path} is an office document: save it as plain text")
    if path.suffix == ".p" or path.name == GREFS:
        return read_refer(job, path)
    document = _document(path) if path.suffix.lower() == ".json" else None
    if isinstance(document, dict) and "images" in document:
        return read_coco(job, path, document)
    if is_labelme(document):
        return read_labelme(job, [path], path.parent)
    return _read_records(job, path, several)


def _document(path: Path) -> Any:
    """The one value in a JSON file, or None if it holds one record after another."""
    try:
        return read_json(path, compact_polygons)
    except UserError:
        with suppress(UserError):
            if any(parse_record(text) for *_, text in islice(record_texts(path), 1)):
                return None
        raise


def _read_records(job: Job, path: Path, several: bool) -> Iterator[Entry]:
    """Among `several` files, a line's number is not enough for its id, and `val.jsonl` must not be trained on."""

    @cache
    def find(name: str) -> PhotoFile:
        return job.photo(name, [path.parent]).result()

    split = split_of(path.parent, path.stem, job.choices.split).rpartition("/")[2]
    named = job.choices.split or (split if several else None)
    for number, place, text in record_texts(path):
        with job.record(place):
            fields, id_ = parse_record(text), f"{path}:{number}" if several else str(number)
            if "conversations" in fields and "expression" not in fields:
                yield from read_conversation(job, fields, place, id_, f"{path.stem}/{split}", find)
            else:
                yield read_line(fields | {"split": fields.get("split") or named}, id_, path.parent, find)
