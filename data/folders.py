"""Folders that are written whole or not at all, and that name their format and its version."""

import hashlib
import json
import os
import shutil
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from contour_rl.data.errors import UserError
from contour_rl.data.s3 import Place, S3Path
from contour_rl.data.scratch import Scratch

DRAFT = ".contour-rl-draft-"
"""In the name of a folder that is only part written, or part removed."""


@contextmanager
def staged(folder: Place, manifest: str = "", *, replace: bool = True) -> Iterator[Path]:
    """Yield an empty folder that takes the place of `folder` if the block succeeds.

    On S3 that can't be one act, so the file called `manifest` is there only when all the others are. Without
    `replace`, `folder` must be vacant both before the block and after it.
    """
    check = (lambda _: None) if replace else require_vacant
    check(folder)
    if isinstance(folder, S3Path):
        with closing(Scratch()) as scratch:
            (draft := scratch.path / "draft").mkdir()
            yield draft
            check(folder)
            folder.replace_with(draft, manifest)
        return
    folder = folder.resolve()
    draft = folder.with_name(f".{folder.name}{DRAFT}{uuid.uuid4().hex[:8]}")
    old = draft.with_name(f"{draft.name}.old")
    draft.mkdir(parents=True)
    try:
        yield draft
        for path in draft.iterdir():
            flush(path)
        check(folder)
        if folder.exists():
            folder.rename(old)
        draft.rename(folder)
        shutil.rmtree(old, ignore_errors=True)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def write_whole(file: Place, content: bytes) -> None:
    """A reader sees the old content or the new, never a part."""
    if isinstance(file, S3Path):
        file.write_bytes(content)
        return
    file.parent.mkdir(exist_ok=True)
    (draft := file.with_name(f".{file.name}")).write_bytes(content)
    flush(draft)
    draft.replace(file)


def sizes_in(folder: Place) -> dict[str, int]:
    """Of its files, if it exists, but for hidden ones."""
    if isinstance(folder, S3Path):
        return {name: info.size for name, info in folder.files().items()}
    sizes = {}
    for path in folder.glob("[!.]*"):
        with suppress(FileNotFoundError):  # Another process may be at work in it.
            sizes[path.name] = path.stat().st_size
    return sizes


def delete(file: Place) -> None:
    with suppress(FileNotFoundError):
        file.unlink()


def remove(folder: Place) -> None:
    if isinstance(folder, S3Path):
        folder.remove(folder.files())
    else:
        shutil.rmtree(folder, ignore_errors=True)


def move_files(folder: Path, into: Path) -> None:
    for path in folder.iterdir():
        shutil.move(path, into / path.name)
    folder.rmdir()


def flush(path: Path) -> None:
    """To the disk itself, since a pre-empted machine loses its cache."""
    with path.open("rb") as file:
        os.fsync(file)


def digest(files: Iterable[Path]) -> str:
    """Of the files' contents, in order."""
    whole = hashlib.sha256()
    for path in files:
        with path.open("rb") as file:
            whole.update(hashlib.file_digest(file, "sha256").digest())
    return whole.hexdigest()[:32]


def is_vacant(folder: Place) -> bool:
    if isinstance(folder, S3Path):
        return not folder.files()
    return not folder.exists() or (folder.is_dir() and not any(folder.iterdir()))


def require_vacant(folder: Place) -> None:
    if not is_vacant(folder):
        raise UserError(f"{folder} already exists: choose another --out, or remove it")


def read_json(path: Place, object_hook: Callable[[dict[str, Any]], Any] | None = None) -> Any:
    try:
        return json.loads(path.read_bytes(), object_hook=object_hook)
    except OSError as error:
        raise UserError(f"{path} can't be read: {error.strerror or error}") from error
    except UnicodeDecodeError:
        raise UserError(f"{path} is not Unicode text: save it as UTF-8") from None
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is not valid JSON: {error}") from error


@dataclass(frozen=True)
class Format:
    """A kind of folder, known by the JSON manifest in it."""

    name: str
    manifest: str
    version: int

    def text(self, **fields: Any) -> str:
        return json.dumps({"format": f"contour-rl {self.name}", "version": self.version, **fields}, indent=2) + "\n"

    def write(self, folder: Path, **fields: Any) -> None:
        (folder / self.manifest).write_text(self.text(**fields), encoding="utf-8")

    def read(self, folder: Place) -> dict[str, Any]:
        """The manifest's own fields."""
        path = folder / self.manifest
        if not path.is_file():
            raise UserError(f"{folder} is not a contour-rl {self.name}: it has no {self.manifest}")
        content = read_json(path)
        if not isinstance(content, dict) or content.pop("format", None) != f"contour-rl {self.name}":
            raise UserError(f"{folder} is not a contour-rl {self.name}: its {self.manifest} is of another kind")
        if (version := content.pop("version", None)) != self.version:
            raise UserError(f"{path} has format version {version}, and this release reads version {self.version}")
        return content
