"""How a run is going, from its last rows of figures. The live view and `status` show the same."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

RECENT_STEPS = 20
STAGES = {
    "data": ("Reading the data is", "raise expressions_per_image, or put the data on a faster disk"),
    "rollout": ("The rollout workers are", "raise expressions_per_image, or lower rollout.rollouts_per_group"),
    "reward": ("The reward workers are", "use a cheaper reward, or lower rollout.rollouts_per_group"),
    "learner": ("The learner is", "raise expressions_per_image, or use a faster device"),
    "sync": ("Weight sync is", "raise groups_per_step, or rollout.max_staleness"),
    "eval": ("Held-out evaluation is", "raise eval_every, or lower eval_expressions"),
    "checkpoint": ("Saving is", "raise checkpoint_every"),
    "monitor": ("Monitoring is", "raise monitor.picture_every"),
}
"""For each, the subject of a sentence and what relieves it where there is no room for another worker."""
Figures = Mapping[str, float]


@dataclass(frozen=True)
class Status:
    step: int
    steps: int
    seconds_left: float
    figures: dict[str, float]
    """Means over the recent steps. Rates are counts over the wall time."""
    stages: dict[str, float]
    """Seconds a step. Those that run side by side add up to more than the step."""
    workers: dict[str, dict[str, float]]
    bottleneck: str


def summarise(rows: Sequence[Figures], config: Mapping[str, Any], room: Mapping[str, str]) -> Status:
    """The time of an evaluation or a save is spread over the steps between two.

    `room` has the stages that the cluster could give another worker, each with the settings to raise for that.
    """
    steps, every = config["steps"], {stage: config[f"{stage}_every"] for stage in ("eval", "checkpoint")}
    recent = rows[-RECENT_STEPS:]
    wall = sum(row["time/step_s"] for row in recent)
    figures = {name: value for row in rows for name, value in row.items() if name == "held_out/giou"}
    for name in dict.fromkeys(name for row in recent for name in row if not name.startswith(("held_out/", "step"))):
        if name.endswith(("_per_s", "/busy")):
            figures[name] = sum(row.get(name, 0) * row["time/step_s"] for row in recent) / wall
        else:
            figures[name] = fmean(row[name] for row in recent if name in row)

    stages, pace = {}, wall / len(recent)
    for stage in STAGES:
        if spent := [
            row[f"time/{stage}_s"] for row in (rows if stage in every else recent) if f"time/{stage}_s" in row
        ]:
            stages[stage] = spent[-1] / (every[stage] or steps) if stage in every else sum(spent) / len(recent)
            pace += stages[stage] - sum(row.get(f"time/{stage}_s", 0) for row in recent) / len(recent)
    workers: dict[str, dict[str, float]] = defaultdict(dict)
    for name in [name for name in figures if name.startswith("workers/")]:
        _, worker, figure = name.split("/")
        workers[worker.replace("_", " ")][figure] = figures.pop(name)

    slowest, step = max(stages, key=stages.__getitem__), int(rows[-1]["step"])
    subject, relief = STAGES[slowest]
    if slowest in room:
        relief = f"raise {room[slowest]}"
    sentence = f"{subject} the bottleneck, at {min(1, stages[slowest] / pace):.0%} of a step: {relief}."
    return Status(step, steps, pace * (steps - step), figures, stages, dict(workers), sentence)
