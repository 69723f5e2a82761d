"""The run folder: what is in it, and when a run may pick up from it."""

import fcntl
import json
import shutil
from pathlib import Path
from typing import Any

import yaml

from contour_rl.cluster.config import RunConfig
from contour_rl.data.errors import UserError
from contour_rl.data.folders import Format, is_vacant
from contour_rl.data.settings import flatten

FORMAT = Format("run", "run.json", version=1)
KEPT_CHECKPOINTS = 2
Summary = dict[str, Any]


class RunFolder:
    def __init__(self, config: RunConfig) -> None:
        """Claim the folder until `close`, or until the process ends."""
        self.path = config.out
        if is_vacant(self.path):
            self.path.mkdir(parents=True, exist_ok=True)
            FORMAT.write(self.path)
        elif not (self.path / FORMAT.manifest).exists():
            raise UserError(f"{self.path} exists and is not a run folder: choose another out")
        FORMAT.read(self.path)
        self._lock = (self.path / FORMAT.manifest).open("a")
        try:
            self._claim(config)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._lock.close()

    def checkpoint(self, step: int) -> Path:
        return self.path / "checkpoints" / f"step-{step}"

    def saved_steps(self) -> list[int]:
        names = (path.name.removeprefix("step-") for path in self.path.glob("checkpoints/step-*"))
        return sorted(int(name) for name in names if name.isdecimal())

    def prune(self) -> None:
        for step in self.saved_steps()[:-KEPT_CHECKPOINTS]:
            shutil.rmtree(self.checkpoint(step))

    def read_summary(self) -> Summary:
        return json.loads((self.path / "summary.json").read_bytes())

    def write_summary(self, summary: Summary) -> None:
        self._write("summary.json", json.dumps(summary, indent=2) + "\n")

    def _claim(self, config: RunConfig) -> None:
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UserError(f"another run is writing to {self.path}: choose another out") from None
        fields = config.model_dump(mode="json")
        if saved := self.saved_steps():
            before = dict(flatten(yaml.safe_load((self.path / "config.yaml").read_bytes())))
            if ("stage" in before) != ("stage" in fields):
                raise UserError(f"{self.path} holds a run of another stage: choose another out")
            for key, value in flatten(fields):
                if key not in config.FREE_ON_RESUME and before.get(key, value) != value:
                    raise UserError(
                        f"{self.path} holds a run with {key}={before[key]}, not {value}: "
                        "put it back to resume, or choose another out"
                    )
            if saved[-1] > config.steps:
                raise UserError(f"{self.path} is at step {saved[-1]}, past steps={config.steps}: choose another out")
        elif (self.path / "final").exists():
            raise UserError(f"{self.path} holds a finished run, and no checkpoint to go on from: choose another out")
        if Path(config.model).is_relative_to(self.path):
            raise UserError(f"model is inside {self.path}, where this run would overwrite it: choose another out")
        self._write("config.yaml", yaml.safe_dump(fields, sort_keys=False, allow_unicode=True))

    def _write(self, name: str, text: str) -> None:
        draft = self.path / f".{name}"
        draft.write_text(text, encoding="utf-8")
        draft.replace(self.path / name)
