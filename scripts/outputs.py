"""Where commands put their files, and how they name them."""

import os
import re
import shlex
import zlib
from contextlib import suppress
from itertools import count
from pathlib import Path

from contour_rl.data.s3 import Place


def new_folder(command: str) -> Path:
    """Where results go without --out. Making it claims it, so commands side by side get one each."""
    for number in count(1):
        with suppress(FileExistsError):
            (path := Path(f"runs/{command}-{number}")).mkdir(parents=number == 1)
            break
    return path


def file_name(text: str, space: str = " ") -> str:
    """Safe, short, and different for different texts."""
    name = re.sub(r"[^\w+]+", "-", text).strip("-")[:48]
    return name if name.replace("-", space) == text else f"{name}-{zlib.crc32(text.encode()):08x}".lstrip("-")


def shown(path: Place) -> str:
    """Short, and fit to paste into a shell."""
    return shlex.quote(
        os.path.relpath(path) if isinstance(path, Path) and path.is_relative_to(Path.cwd()) else str(path)
    )
