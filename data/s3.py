"""Folders on S3. It has no rename and no append, so files are worked on locally, and travel whole."""

import hashlib
import os
import uuid
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from fnmatch import fnmatch
from functools import cache
from pathlib import Path
from typing import Any

from contour_rl.data.errors import UserError

SCHEME = "s3://"
CONNECT_SECONDS, SILENCE_SECONDS = 10, 30
"""A request fails after this long with no connection, or with no data. pyarrow's defaults are 1 and 3."""
RETRIES, FEW_RETRIES = 12, 2
"""The pause before a retry doubles from 50 ms, so 12 outlast an outage of 100 s."""
_retries = ContextVar("retries", default=RETRIES)


@dataclass(frozen=True)
class S3Path:
    key: str
    """With the bucket in front."""

    def __str__(self) -> str:
        return SCHEME + self.key

    def __truediv__(self, name: str) -> "S3Path":
        return S3Path(f"{self.key}/{name}")

    def files(self) -> dict[str, Any]:
        """pyarrow's record of every file below this folder, by its relative path."""
        from pyarrow import fs

        found = self._system.get_file_info(fs.FileSelector(self.key, allow_not_found=True, recursive=True))
        return {info.path.removeprefix(f"{self.key}/"): info for info in found if info.is_file}

    def is_file(self) -> bool:
        return self._system.get_file_info(self.key).is_file

    def read_bytes(self) -> bytes:
        with self._system.open_input_stream(self.key, compression=None) as file:
            return file.read()

    def write_bytes(self, content: bytes) -> None:
        with self._system.open_output_stream(self.key, compression=None) as file:
            file.write(content)

    def remove(self, names: Iterable[str]) -> None:
        for name in names:
            (self / name).unlink()

    def unlink(self) -> None:
        self._system.delete_file(self.key)

    def upload(self, file: Path) -> None:
        """An object appears whole, or not at all."""
        from pyarrow import fs

        fs.copy_files(str(file), self.key, source_filesystem=fs.LocalFileSystem(), destination_filesystem=self._system)

    def download(self, file: Path) -> None:
        from pyarrow import fs

        file.parent.mkdir(parents=True, exist_ok=True)
        draft = file.with_name(f".{uuid.uuid4().hex}")
        try:
            fs.copy_files(self.key, str(draft), self._system, fs.LocalFileSystem())
            draft.replace(file)
        finally:
            draft.unlink(missing_ok=True)

    def replace_with(self, folder: Path, manifest: str) -> None:
        """The manifest goes first and comes back last, so a folder that has one is whole."""
        old, new = self.files(), sorted(path.name for path in folder.iterdir())
        self.remove(sorted(old.keys() - (set(new) - {manifest}), key=lambda name: name != manifest))
        for name in sorted(new, key=lambda name: name == manifest):
            (self / name).upload(folder / name)

    def cached(self, patterns: Sequence[str]) -> Path:
        """A local copy of the files that match, which is brought up to date."""
        home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        folder = home / "contour-rl/s3" / hashlib.sha256(self.key.encode()).hexdigest()[:16]
        if not (files := self.files()):
            raise UserError(f"there is nothing at {self}")
        for stale in (path for path in folder.glob("[!.]*") if path.name not in files):
            stale.unlink()
        for name, info in files.items():
            if "/" not in name and any(fnmatch(name, pattern) for pattern in patterns):
                own = (folder / name).stat() if (folder / name).exists() else None
                if own is None or (own.st_size, own.st_mtime_ns) != (info.size, info.mtime_ns):
                    (self / name).download(folder / name)
                    os.utime(folder / name, ns=(info.mtime_ns, info.mtime_ns))
        return folder

    @property
    def _system(self) -> Any:
        return _connect(self.key.partition("/")[0])[_retries.get()]


Place = Path | S3Path


def place(name: str | os.PathLike[str] | S3Path) -> Place:
    if not isinstance(name, str | os.PathLike | S3Path) or not (text := str(name)).removeprefix(SCHEME).strip("/"):
        raise ValueError(f"give a path or an {SCHEME} address")
    if text.startswith(SCHEME):
        return S3Path("/".join(filter(None, text.removeprefix(SCHEME).split("/"))))
    if "://" in text:
        raise ValueError(f"{text} is neither a path nor an {SCHEME} address")
    return Path(text).expanduser()


@contextmanager
def few_retries() -> Iterator[None]:
    """For this thread's requests that will be made again soon, and should not wait out an outage."""
    token = _retries.set(FEW_RETRIES)
    try:
        yield
    finally:
        _retries.reset(token)


@cache
def _connect(bucket: str) -> dict[int, Any]:
    """A client for each number of retries. Credentials, region and endpoint come from AWS's usual variables and files.

    They are made together: making one waits for every request in flight, and holds the GIL meanwhile.
    """
    from pyarrow import fs

    region = fs.FileSystem.from_uri(SCHEME + bucket)[0].region  # A URI finds the bucket's region, but sets no timeouts.
    return {
        retries: fs.S3FileSystem(
            region=region,
            endpoint_override=os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL"),
            connect_timeout=CONNECT_SECONDS,
            request_timeout=SILENCE_SECONDS,
            retry_strategy=fs.AwsDefaultS3RetryStrategy(retries),
        )
        for retries in (RETRIES, FEW_RETRIES)
    }
