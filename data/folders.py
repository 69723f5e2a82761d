"""Folders that are written whole or not at all, and that name their format and its version."""

import json
import shutil
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from contour_rl.data.errors import UserError


@contextmanager
def staged(folder: Path) -> Iterator[Path]:
    """Yield an empty folder that takes the place of `folder` if the block succeeds."""
    folder = folder.resolve()
    draft = folder.with_name(f".{folder.name}.{uuid.uuid4().hex[:8]}")
    old = draft.with_name(f"{draft.name}.old")
    draft.mkdir(parents=True)
    try:
        yield draft
        if folder.exists():
            folder.rename(old)
        draft.rename(folder)
        shutil.rmtree(old, ignore_errors=True)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def is_vacant(folder: Path) -> bool:
    return not folder.exists() or (folder.is_dir() and not any(folder.iterdir()))


def require_vacant(folder: Path) -> None:
    if not is_vacant(folder):
        raise UserError(f"{folder} already exists: choose another --out, or remove it")


def read_json(path: Path, object_hook: Callable[[dict[str, Any]], Any] | None = None) -> Any:
    try:
        return json.loads(path.read_bytes(), object_hook=object_hook)
    except OSError as error:
        raise UserError(f"{path} can't be read: {error.strerror}") from None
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

    def write(self, folder: Path, **fields: Any) -> None:
        content = {"format": f"contour-rl {self.name}", "version": self.version, **fields}
        (folder / self.manifest).write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")

    def read(self, folder: Path) -> dict[str, Any]:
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
