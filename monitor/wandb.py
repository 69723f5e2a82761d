"""The same figures and pictures for Weights & Biases."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from PIL import Image

from contour_rl.data.errors import UserError


class WandbLog:
    def __init__(self, project: str, identity: str, run: str, config: Mapping[str, Any], folder: Path) -> None:
        """One `identity` is one W&B run, also across resumes."""
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        try:
            import wandb
        except ImportError:
            raise UserError(
                "monitor.wandb is set, but wandb is missing: install contour-rl with its wandb extra"
            ) from None
        self._picture = wandb.Image
        try:
            self._run = wandb.init(
                project=project,
                id=identity,
                name=run.rpartition("/")[2],
                config=dict(config),
                dir=folder,
                resume="allow",
            )
        except wandb.Error as error:
            raise UserError(f"monitor.wandb: {error}") from None
        self._run.define_metric("*", step_metric="step")  # W&B's own step can't go back to a checkpoint.

    def plot(self, step: int, figures: Mapping[str, float]) -> None:
        self._run.log({"step": step, **figures})

    def picture(self, step: int, name: str, image: Image.Image) -> None:
        self._run.log({"step": step, name: self._picture(image)})

    def close(self) -> None:
        self._run.finish()
