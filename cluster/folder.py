"""The run folder: what is in it, and when a run may pick up from it."""

import json
import shutil
import time
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from fnmatch import fnmatch
from typing import Any

import yaml

from contour_rl.cluster.checkpoints import Checkpoints
from contour_rl.cluster.config import RunConfig
from contour_rl.cluster.locks import LOCK, FileLock, Lease
from contour_rl.data.errors import UserError
from contour_rl.data.folders import DRAFT, Format, write_whole
from contour_rl.data.s3 import Place, S3Path, few_retries
from contour_rl.data.scratch import Scratch
from contour_rl.data.settings import flatten
from contour_rl.monitor.terminal import say
from contour_rl.policy import manifest

FORMAT = Format("run", "run.json", version=2)
CONFIG, METRICS, SUMMARY, ROLLOUTS = "config.yaml", "metrics.jsonl", "summary.json", "rollouts"
SCENES = "data"
SHARE_SECONDS = 30
Summary = dict[str, Any]


def saved_config(run: Place) -> dict[str, Any]:
    FORMAT.read(run)
    return yaml.load((run / CONFIG).read_bytes(), yaml.CSafeLoader)


def saved_room(run: Place) -> dict[str, str]:
    """Empty if the run has not said."""
    return FORMAT.read(run).get("room", {})


class RunFolder(ExitStack):
    """Held until `close`, or until the process ends. On S3, logs are kept in a local `path` and uploaded whole."""

    def __init__(self, config: RunConfig, sources: Mapping[str, str], vet: Callable[[bool], None] | None) -> None:
        """`sources` has a fingerprint for each key whose content must stay the same.

        `vet` is told whether this is a resume, and may refuse it before the config is overwritten.
        """
        super().__init__()
        self._out = out = config.out
        self._sources = dict(sources)
        self.room: dict[str, str] = {}
        names = set(out.files()) if isinstance(out, S3Path) else {path.name for path in out.glob("[!.]*")}
        if names - {LOCK} and FORMAT.manifest not in names:
            raise UserError(f"{out} exists and is not a run folder: choose another out")
        with ExitStack() as stack:
            self._lock = stack.enter_context(closing(Lease(out) if isinstance(out, S3Path) else FileLock(out)))
            self.path = stack.enter_context(closing(Scratch())).path if isinstance(out, S3Path) else out
            self.checkpoints = Checkpoints(out / "checkpoints", self.path)
            self._shared = time.monotonic()
            self._claim(config, sources, vet)
            self.push(stack.pop_all())

    def write_summary(self, summary: Summary) -> None:
        self._write(SUMMARY, json.dumps(summary, indent=2) + "\n")

    def write_room(self, room: dict[str, str]) -> None:
        """The stages that the cluster could give another worker, for the advice of the live view and `status`."""
        self.room = room
        self._write(FORMAT.manifest, FORMAT.text(id=self.id, sources=self._sources, room=room))

    def confirm_lock(self) -> None:
        self._lock.confirm()

    @contextmanager
    def weathering(self) -> Iterator[None]:
        """For what will be tried again soon, and is not worth ending a run for if S3 is away."""
        try:
            with few_retries():
                yield
        except OSError as error:
            if not isinstance(self._out, S3Path):
                raise
            say(f"Going on, though {self._out} can't be reached: {error}")

    def share(self, name: str) -> None:
        """Make a file that was written below `path` part of the run folder."""
        if isinstance(self._out, S3Path):
            self.confirm_lock()
            (self._out / name).upload(self.path / name)

    def share_logs(self, *, now: bool = False) -> None:
        if now or time.monotonic() - self._shared > SHARE_SECONDS:
            self._shared = time.monotonic()
            for path in (self.path / METRICS, *self.path.glob("tensorboard/*")):
                self.share(path.relative_to(self.path).as_posix())

    def _claim(self, config: RunConfig, sources: Mapping[str, str], vet: Callable[[bool], None] | None) -> None:
        out, fields = self._out, config.model_dump(mode="json")
        if config.model.startswith(f"{out}/"):
            raise UserError(f"model is inside {out}, where this run would overwrite it: choose another out")
        if saved := self.checkpoints.steps():
            self._require_same(config, fields, sources)
            if saved[-1] > config.steps:
                raise UserError(f"{out} is at step {saved[-1]}, past steps={config.steps}: choose another out")
            if isinstance(out, S3Path):
                (out / METRICS).download(self.path / METRICS)
        elif any((out / name / manifest.FORMAT.manifest).is_file() for name in ("final", "best")):
            raise UserError(f"{out} holds a finished run, and no checkpoint to go on from: choose another out")
        for draft in (*self.path.glob(f".*{DRAFT}*"), *self.path.glob(f"checkpoints/.*{DRAFT}*")):
            shutil.rmtree(draft, ignore_errors=True)
        self.id: str = FORMAT.read(out)["id"] if saved else uuid.uuid4().hex
        self._write(FORMAT.manifest, FORMAT.text(id=self.id, sources=dict(sources)))
        if vet:
            vet(bool(saved))
        self._write(CONFIG, yaml.safe_dump(fields, sort_keys=False, allow_unicode=True))

    def _require_same(self, config: RunConfig, fields: Mapping[str, Any], sources: Mapping[str, str]) -> None:
        out, then = self._out, FORMAT.read(self._out)["sources"]
        before, now = dict(flatten(saved_config(out))), dict(flatten(fields))
        if ("stage" in before) != ("stage" in now):
            raise UserError(f"{out} holds a run of another stage: choose another out")
        mix = dict.fromkeys((key for key in before | now if key.startswith("mix.")), 1.0)
        for key, value in (mix | now).items():
            old = (mix | before).get(key, value)
            if key in sources and then.get(key) != sources[key]:
                change = f"another {key}: what {value} holds is not what {old} held"
            elif old != value and not any(fnmatch(key, free) for free in config.FREE_ON_RESUME):
                change = f"{key}={old}, not {value}"
            else:
                continue
            raise UserError(f"{out} holds a run with {change}: put it back to resume, or choose another out")

    def _write(self, name: str, text: str) -> None:
        self.confirm_lock()
        write_whole(self._out / name, text.encode())
