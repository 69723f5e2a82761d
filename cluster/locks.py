"""One run a folder. A lock dies with its run, however the run ends."""

import fcntl
import threading
import time
import uuid
from contextlib import suppress
from pathlib import Path
from typing import IO

from contour_rl.data.errors import UserError
from contour_rl.data.s3 import Place, S3Path

LOCK = "lock"
BEAT_SECONDS = 3
MISSED_BEATS = 4


def _taken(folder: object) -> UserError:
    return UserError(f"another run is writing to {folder}: choose another out")


def is_held(folder: Place) -> bool:
    with suppress(FileNotFoundError):
        if isinstance(folder, S3Path):
            return time.time() - float((folder / LOCK).read_bytes().split()[-1]) < BEAT_SECONDS * MISSED_BEATS
        with (folder / LOCK).open() as file:
            return not _try_lock(file, fcntl.LOCK_SH)
    return False


def _try_lock(file: IO[str], kind: int) -> bool:
    try:
        fcntl.flock(file, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


class FileLock:
    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self._file = (folder / LOCK).open("a")
        for _ in range(5):  # Whoever asks `is_held` has it for a moment.
            if _try_lock(self._file, fcntl.LOCK_EX):
                return
            time.sleep(0.05)
        self._file.close()
        raise _taken(folder)

    def confirm(self) -> None:
        pass

    def close(self) -> None:
        self._file.close()


class Lease:
    """S3 has no locks. The holder keeps rewriting an object, and one that stays the same was left by a dead run."""

    def __init__(self, folder: S3Path) -> None:
        self._folder, self._name = folder, uuid.uuid4().hex.encode()
        self._closing = threading.Event()
        if found := self._read():
            for _ in range(MISSED_BEATS):
                time.sleep(BEAT_SECONDS)
                if self._read() not in (found, b""):
                    raise _taken(folder)
        self._write()
        time.sleep(1)  # Of two runs that start together, the one that wrote last holds it.
        self.confirm()
        self._heart = threading.Thread(target=self._beat, daemon=True)
        self._heart.start()

    def confirm(self) -> None:
        """A run that was cut off for a while may have been taken for dead. It must then write nothing more."""
        if not self._read().startswith(self._name):
            raise _taken(self._folder)

    def close(self) -> None:
        self._closing.set()
        self._heart.join()
        with suppress(OSError, UserError):
            self.confirm()
            self._folder.remove([LOCK])

    def _beat(self) -> None:
        with suppress(UserError):
            while not self._closing.wait(BEAT_SECONDS):
                with suppress(OSError):
                    self.confirm()
                    self._write()

    def _read(self) -> bytes:
        with suppress(FileNotFoundError):
            return (self._folder / LOCK).read_bytes()
        return b""

    def _write(self) -> None:
        (self._folder / LOCK).write_bytes(self._name + f" {time.time()}".encode())
