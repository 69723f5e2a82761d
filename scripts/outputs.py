"""Where commands put their files, and how they name them."""

import os
import re
import shlex
import zlib
from itertools import count
from pathlib import Path


def output_folder(out: Path | None, command: str, as_json: bool) -> Path | None:
    """Without --out, a folder that does not exist yet, or none at all under --json."""
    if out or as_json:
        return out
    return next(path for number in count(1) if not (path := Path(f"runs/{command}-{number}")).exists())


def file_name(text: str, space: str = " ") -> str:
    """Safe, short, and different for different texts."""
    name = re.sub(r"[^\w+]+", "-", text).strip("-")[:48]
    return name if name.replace("-", space) == text else f"{name}-{zlib.crc32(text.encode()):08x}".lstrip("-")


def shown(path: Path) -> str:
    """Short, and fit to paste into a shell."""
    return shlex.quote(os.path.relpath(path) if path.is_relative_to(Path.cwd()) else str(path))
