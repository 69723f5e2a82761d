"""The commands demo, sft and train. The loops are imported once the config has passed."""

import shlex
import uuid
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from contour_rl.cluster.config import SftRun, TrainRun
from contour_rl.cluster.folder import SCENES
from contour_rl.data.folders import remove
from contour_rl.data.s3 import Place, place
from contour_rl.scripts.configs import Config, load_config
from contour_rl.scripts.outputs import shown
from contour_rl.scripts.tables import print_metrics

DEMO_STEPS = 500
"""A third of the preset's run, so that two cores finish within six minutes."""


def demo(out: str, overrides: Sequence[str]) -> None:
    train("tiny", [f"out={out}", f"steps={DEMO_STEPS}", *overrides])


def train(config: str, overrides: Sequence[str], check: bool = False) -> None:
    run = load_config(TrainRun, config, overrides)
    from contour_rl.cluster import loops

    if check:
        _check(run, loops.train)
        return
    _report(run.out, loops.train(run))
    from contour_rl.data.store import Dataset, is_training

    data = run.data or run.out / SCENES
    if run.eval_split:
        print(f"Next: contour-rl eval {shown(run.out / 'final')} {shown(data)} --split {shlex.quote(run.eval_split)}")
    elif all(map(is_training, Dataset(data).splits)):
        print(f"Next: contour-rl predict {shown(run.out / 'final')} PHOTO EXPRESSION")
    else:
        print(f"Next: contour-rl eval {shown(run.out / 'final')} {shown(data)}")


def sft(config: str, overrides: Sequence[str], check: bool) -> None:
    run = load_config(SftRun, config, overrides)
    from contour_rl.cluster import loops

    if check:
        _check(run, loops.sft)
        return
    _report(run.out, loops.sft(run))
    if run.head == "ssvg":
        print(f"Next: contour-rl predict {shown(run.out / 'final')} PHOTO EXPRESSION")
        return
    command = "sft {} stage=2" if run.stage == 1 else "train {}"
    data = f" data={shown(run.data)}" if run.data else ""
    data += f" eval_split={shlex.quote(run.eval_split)}" if run.eval_split else ""
    data += "".join(f" {shlex.quote(f'mix.{name}={weight:g}')}" for name, weight in run.mix.items())
    preset = "CONFIG" if Path(config).is_file() else config
    print(f"Next: contour-rl {command.format(preset)} model={shown(run.out / 'final')}{data}")


def _check(run: Config, loop: Callable[..., object]) -> None:
    """Two steps, in a folder of their own beside the run's. Nothing is retried."""
    out = place(f"{run.out}-check-{uuid.uuid4().hex[:8]}")
    cluster = run.cluster.model_copy(update={"retries": 0})
    try:
        loop(run.model_copy(update={"out": out, "steps": 2, "eval_expressions": 16, "cluster": cluster}), check=True)
    finally:
        remove(out)
    print("All checks passed.")


def _report(out: Place, summary: dict[str, Any]) -> None:
    if summary["after"]["samples"]:
        print_metrics({"before": summary["before"], "after": summary["after"]})
    else:
        print("Nothing with masks was held out, so nothing was measured. Name a split with eval_split.")
    print(f"Model: {shown(out / 'final')}")
    if (out / "contours.png").is_file():
        print(f"Examples: {shown(out / 'contours.png')}")
