"""One run a folder. A lock dies with its run, however the run ends."""

import fcntl
import threading
import time
import uuid
from contextlib import suppress
from pathlib import Path
from typing import IO

from contour_rl.data.errors import UserError
from contour_rl.data.s3 import Place, S3Path, few_retries

LOCK = "lock"
BEAT_SECONDS = 3
SLOWEST_BEAT_SECONDS = 30
MISSED_BEATS = 4


def _taken(folder: object) -> UserError:
    return UserError(f"another run is writing to {folder}: choose another out")


def is_held(folder: Place) -> bool:
    with suppress(FileNotFoundError):
        if isinstance(folder, S3Path):
            lease = (folder / LOCK).read_bytes()
            return time.time() - float(lease.split()[-1]) < _interval(lease) * MISSED_BEATS
        with (folder / LOCK).open() as file:
            return not _try_lock(file, fcntl.LOCK_SH)
    return False


def _interval(lease: bytes) -> float:
    """A lease is its holder's name, the seconds between its beats, and the time. Older ones have no interval."""
    fields = lease.split()
    return float(fields[1]) if len(fields) == 3 else BEAT_SECONDS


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
                time.sleep(_interval(found))
                if self._read() not in (found, b""):
                    raise _taken(folder)
        self._write()
        time.sleep(1 + self._latency)  # Of two runs that start together, the one that wrote last holds it.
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
        with suppress(OSError, UserError), few_retries():
            self.confirm()
            self._folder.remove([LOCK])

    def _beat(self) -> None:
        with suppress(UserError), few_retries():
            while not self._closing.wait(BEAT_SECONDS):
                with suppress(OSError):
                    self.confirm()
                    self._write()

    def _read(self) -> bytes:
        started, lease = time.monotonic(), b""
        with suppress(FileNotFoundError):
            lease = (self._folder / LOCK).read_bytes()
        self._latency = time.monotonic() - started
        return lease

    def _write(self) -> None:
        """A beat is a read and a write, which take about three reads' time. On a slow server that is most of it."""
        interval = min(BEAT_SECONDS + 3 * self._latency, SLOWEST_BEAT_SECONDS)
        (self._folder / LOCK).write_bytes(self._name + f" {interval:05.2f} {time.time():.3f}".encode())
