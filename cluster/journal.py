"""All that a run records and shows of its steps."""

import math
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing

import numpy as np
import pyarrow as pa

from contour_rl.cluster.config import SftRun, TrainRun
from contour_rl.cluster.folder import ROLLOUTS, RunFolder
from contour_rl.data.store import Dataset
from contour_rl.monitor.live import StepDisplay, time_left
from contour_rl.monitor.log import MetricsLog
from contour_rl.monitor.pictures import group_pictures
from contour_rl.monitor.rollouts import RolloutLog, by_group
from contour_rl.monitor.wandb import WandbLog

NOTE_SECONDS = 60


class Journal(ExitStack):
    def __init__(
        self,
        config: SftRun | TrainRun,
        folder: RunFolder,
        dataset: Dataset,
        step: int,
        announce: Callable[[str, Mapping[str, float]], None],
    ) -> None:
        """What was recorded after `step` is forgotten. `announce` takes the run's name and each step's figures."""
        super().__init__()
        self._config, self._folder, self._dataset, self._announce = config, folder, dataset, announce
        self._metrics = self.enter_context(closing(MetricsLog(folder.path, step)))
        self._logs: list[MetricsLog | WandbLog] = [self._metrics]
        if project := config.monitor.wandb:
            log = WandbLog(project, folder.id, str(config.out), config.model_dump(mode="json"), folder.path)
            self._logs.append(self.enter_context(closing(log)))
        self._rollouts = RolloutLog(config.out / ROLLOUTS, step, config.monitor.rollouts_mb * 1e6)
        self._noted = -math.inf
        self._display = self.enter_context(closing(StepDisplay(dict(config), folder.room)))

    def begin(self, before: Mapping[str, float]) -> None:
        """The held-out curves start at step 0, which has no row."""
        for log in self._logs:
            log.plot(0, before)

    def write(self, step: int, figures: Mapping[str, float], rollouts: pa.Table | None) -> None:
        self._metrics.append(step, figures)
        for log in self._logs:
            log.plot(step, figures)
        self._announce(str(self._config.out), figures)
        status = self._display.show({"step": step, **figures})
        if status and time.monotonic() - self._noted > NOTE_SECONDS:
            self._noted = time.monotonic()
            self._metrics.note(step, "status", f"{status.bottleneck} {time_left(status)}.")
        if rollouts and (every := self._config.monitor.picture_every) and (step == 1 or step % every == 0):
            self._draw(step, rollouts)
        with self._folder.weathering():
            self._folder.share_logs()
            if rollouts:
                self._rollouts.write(rollouts)

    def flush(self) -> None:
        """Before a checkpoint, which must never be ahead of the logs."""
        self._metrics.flush()
        self._rollouts.flush()
        self._folder.share_logs(now=True)

    def _draw(self, step: int, rollouts: pa.Table) -> None:
        """The group that has most to show: several targets, and rewards that differ."""
        rows = max(by_group(rollouts), key=lambda own: (min(2, own[0]["targets"]), np.ptp([r["reward"] for r in own])))
        for name, image in group_pictures(self._dataset.load([rows[0]["sample"]])[0], rows).items():
            for log in self._logs:  # One picture each, as a dashboard's cards are small.
                log.picture(step, f"group/{name}", image)
