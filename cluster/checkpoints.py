"""A run's checkpoints. Each is written whole or not at all, and is checked before it is trusted."""

import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from contour_rl.data.errors import UserError
from contour_rl.data.folders import DRAFT, Format, digest, staged
from contour_rl.data.s3 import Place, S3Path
from contour_rl.monitor.terminal import say

FORMAT = Format("training checkpoint", "checkpoint.json", version=1)
KEPT = 2
"""The newest ones. The best by held-out gIoU is kept too."""


@dataclass(frozen=True)
class Checkpoint:
    step: int
    folder: Path
    """On this machine."""
    summary: dict[str, Any]
    """The run's, as it then stood."""


class Checkpoints:
    def __init__(self, folder: Place, scratch: Path) -> None:
        self._folder, self._scratch = folder, scratch
        self._damaged: set[int] = set()

    def steps(self) -> list[int]:
        """On S3, one with no manifest is an upload that never ended."""
        if isinstance(self._folder, S3Path):
            names = [name.partition("/")[0] for name in self._folder.files() if name.endswith(FORMAT.manifest)]
        else:
            names = [path.name for path in self._folder.glob("step-*")]
        return sorted(int(number) for name in names if (number := name.removeprefix("step-")).isdecimal())

    def latest(self) -> Checkpoint | None:
        """The newest that is whole. If there are only damaged ones, starting afresh is the user's choice."""
        faults = []
        for step in reversed(self.steps()):
            try:
                found = self._open(step)
            except UserError as error:
                if isinstance(error.__cause__, OSError):  # The storage is at fault, and the checkpoint may be whole.
                    raise
                faults.append(f"the checkpoint of step {step} is damaged: {error}")
                self._damaged.add(step)
                continue
            for fault in faults:
                say(f"Falling back to step {step}, as {fault}")
            return found
        if faults:
            raise UserError(f"{faults[0]}, and no earlier one is whole: choose another out to start again")
        return None

    @contextmanager
    def saving(self, step: int, summary: dict[str, Any]) -> Iterator[Path]:
        """Yield a folder for the learner's state. Older checkpoints go only once this one is safe."""
        with staged(self._folder / f"step-{step}", FORMAT.manifest) as draft:
            yield draft
            FORMAT.write(draft, digest=_digest(draft), summary=summary)
        self._damaged.discard(step)
        finished = self.steps()
        whole = [saved for saved in finished if saved not in self._damaged]
        kept = {*whole[-KEPT:], summary["best"] and summary["best"]["step"]}
        for old in (saved for saved in finished if saved < step and saved not in kept):
            self._remove(old)
        if isinstance(self._folder, S3Path):
            matches = (re.match(r"step-(\d+)/.*", name) for name in self._folder.files())
            self._folder.remove(match[0] for match in matches if match and int(match[1]) not in finished)

    def _open(self, step: int) -> Checkpoint:
        folder = self._folder / f"step-{step}"
        fields = FORMAT.read(folder)
        if isinstance(remote := folder, S3Path):
            shutil.rmtree(folder := self._scratch / "checkpoint", ignore_errors=True)
            for name in remote.files():
                (remote / name).download(folder / name)
        assert isinstance(folder, Path)
        if fields.get("digest") != _digest(folder) or "summary" not in fields:
            raise UserError("its files are not those that were saved")
        return Checkpoint(step, folder, fields["summary"])

    def _remove(self, step: int) -> None:
        folder = self._folder / f"step-{step}"
        if isinstance(folder, S3Path):
            folder.remove(sorted(folder.files(), key=lambda name: name != FORMAT.manifest))
        else:  # Hidden first, so that a kill leaves no half of one.
            shutil.rmtree(folder.rename(folder.with_name(f".{folder.name}{DRAFT}")))


def _digest(folder: Path) -> str:
    return digest(sorted(folder.glob("*.safetensors")))
