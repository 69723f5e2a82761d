"""Temporary folders that don't pile up when their processes are killed."""

import fcntl
import shutil
import tempfile
import uuid
from contextlib import suppress
from pathlib import Path

PREFIX, LOCK = "contour-rl-scratch-", ".in-use"


class Scratch:
    """Processes that give one `name` share a folder. It is swept away once none of them holds it."""

    def __init__(self, name: str = "") -> None:
        self.path = Path(tempfile.gettempdir(), PREFIX + (name or uuid.uuid4().hex[:12]))
        while True:
            self.path.mkdir(mode=0o700, exist_ok=True)
            with suppress(FileNotFoundError):  # Another process swept it at this very moment.
                self._lock = (self.path / LOCK).open("a+")
                fcntl.flock(self._lock, fcntl.LOCK_SH)
                (self.path / LOCK).stat()
                break
        sweep()

    def close(self) -> None:
        self._lock.close()
        sweep()


def sweep() -> None:
    for lock in Path(tempfile.gettempdir()).glob(f"{PREFIX}*/{LOCK}"):
        with suppress(OSError), lock.open("r+") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            shutil.rmtree(lock.parent)
