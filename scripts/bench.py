"""The command bench: the real loop of stage III, on a stand-in model and generated photos."""

import gc
import json
import math
import resource
import time
from collections.abc import Mapping, Sequence
from contextlib import closing
from statistics import fmean
from typing import Any

from contour_rl.cluster.config import TrainRun
from contour_rl.data.errors import UserError
from contour_rl.data.scratch import Scratch
from contour_rl.monitor.terminal import print_line, print_table, say
from contour_rl.scripts.configs import load_config

STEPS = {"tiny": 12, "small": 3, "paper": 30}
"""The first third warms up."""
FIXED = ("out", "model", "data", "eval_split", "grpo.advantage")
STAGES = {
    "data": "reading the data",
    "rollout_photos": "decoding photos",
    "rollout_tower": "vision tower",
    "rollout_sampling": "sampling",
    "rollout_contours": "contours",
    "reward": "reward",
    "learner_preparing": "advantages",
    "learner_reference": "reference",
    "learner_tokens": "update of the tokens",
    "learner_actions": "update of the actions",
    "learner_optimiser": "optimiser step",
    "sync": "weight sync",
    "monitor": "logging",
}
BRANCHES, FRESH = ("tokens", "actions"), ("ratio", "clip_rate")
Row = Mapping[str, float]


def bench(size: str, boxes: int, side: int, overrides: Sequence[str], as_json: bool) -> None:
    if fixed := [key for key in (text.partition("=")[0] for text in overrides) if key in FIXED]:
        raise UserError(f"bench sets {fixed[0]} itself")
    with closing(Scratch()) as scratch:
        settings = {"out": scratch.path / "run", "data": scratch.path / "data", "model": f"random-{size}-{boxes}"}
        settings |= {"steps": STEPS[size], "groups_per_step": 16, "expressions_per_image": 1, "cluster.address": "none"}
        settings |= {"grpo.advantage": "contour_rl.cluster.baseline:never_zero", "monitor.picture_every": 0}
        settings |= {"eval_split": "val"}
        found = _measure(
            load_config(TrainRun, size, [*(f"{k}={v}" for k, v in settings.items()), *overrides]), boxes, side
        )
    if as_json:
        print(json.dumps({"size": size, **found}))
    else:
        _print(size, found)


def _measure(config: TrainRun, boxes: int, side: int) -> dict[str, Any]:
    from contour_rl.cluster import loops
    from contour_rl.cluster.folder import METRICS
    from contour_rl.cluster.run import TimedRun
    from contour_rl.data import workload
    from contour_rl.data.store import write_dataset

    assert config.data is not None
    count = min(
        256, max(len(workload.SIZES), math.ceil(config.steps * config.groups_per_step / config.expressions_per_image))
    )
    photos = list(workload.photos(count, config.expressions_per_image, boxes, side))
    write_dataset(config.data, [*photos, *workload.photos(1, 1, split="val")])
    started = time.perf_counter()
    loops.train(config, kind=TimedRun)
    wall, host = time.perf_counter() - started, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    rows = list(map(json.loads, (config.out / METRICS).read_bytes().splitlines()))
    for row in rows:
        _require_all_work(row, config, boxes)
    timed = rows[-max(1, 2 * len(rows) // 3) :]

    def per_group(name: str) -> float:
        return 1000 * fmean(row.get(f"time/{name}_s", 0) for row in timed) / config.groups_per_step

    say("Timing one rollout at a time.")
    gc.collect()  # The run's model must leave the GPU first.
    from contour_rl.cluster.baseline import Yardsticks, peak_operations_per_second

    yardsticks, own = Yardsticks(config), per_group("step")
    baseline = 1000 * yardsticks.baseline_seconds([samples[0] for samples in photos])
    policy, operations = yardsticks.policy, yardsticks.operations(photos[0])
    gpus = {name: value for name, value in rows[-1].items() if name.endswith("/gpu_gib")}
    return {
        "ms_per_group": own,
        "baseline_ms_per_group": baseline,
        "speedup": baseline / own,
        "stages_ms_per_group": {name: per_group(name) for name in STAGES},
        "gflop_per_group": operations / 1e9,
        "mfu": 1000 * operations / own / peak_operations_per_second(policy) / max(1, len(gpus)),
        "before_an_update": {
            f"{branch}/{name}": rows[0].get(f"{branch}/{name}") for branch in BRANCHES for name in FRESH
        },
        "warmup_s": wall - len(rows) * own * config.groups_per_step / 1000,
        "peak_host_gib": host if config.cluster.address == "none" else None,
        "peak_gpu_gib": max(gpus.values(), default=None),
        "device": policy.device.type,
        "precision": str(policy.dtype).removeprefix("torch."),
        "expressions_per_image": config.expressions_per_image,
        "timed_steps": len(timed),
    }


def _require_all_work(row: Row, config: TrainRun, boxes: int) -> None:
    """A branch whose rate is 0 is left out on purpose."""
    expected = {"rollout/boxes": boxes, "reward/failed": 0, "learner/skipped": 0}
    for branch, signal in (("vlim", "grounding"), ("head", "contours")):
        if config.learner.peaks[branch]:
            expected[f"signal/{signal}"] = 1
            if not row.get(f"grad_norm/{branch}"):
                raise UserError(f"step {row['step']} skipped work: the {branch} got no gradient")
    for name, value in expected.items():
        if row.get(name) != value:
            raise UserError(f"step {row['step']} skipped work: {name} is {row.get(name)}, and must be {value}")


def _print(size: str, found: dict[str, Any]) -> None:
    whole = found["ms_per_group"]
    rows = [[STAGES[name], f"{ms:,.1f}", f"{ms / whole:.0%}"] for name, ms in found["stages_ms_per_group"].items()]
    rows += [
        ["the whole step", f"{whole:,.1f}", ""],
        ["one rollout at a time", f"{found['baseline_ms_per_group']:,.1f}", ""],
    ]
    print_table([f"{size}, {found['device']}, {found['precision']}, random weights", "ms a group", "share"], rows)
    print_line(f"That is {found['speedup']:.1f} times as fast, over {found['timed_steps']} steps.")
    print_line(
        f"MFU: {found['mfu']:.0%} of this device's measured peak, at {found['gflop_per_group']:,.1f} GFLOP a group."
    )
    for branch in BRANCHES:
        ratio, clipped = (found["before_an_update"][f"{branch}/{name}"] for name in FRESH)
        if ratio is not None:
            print_line(f"Before any update, the {branch}' ratio is {ratio:.4f}, and {clipped:.2%} are clipped.")
    peaks = [
        f"{found[key]:.1f} GiB {where}"
        for key, where in (("peak_gpu_gib", "on a GPU"), ("peak_host_gib", "on the host"))
        if found[key]
    ]
    print_line(f"Start and warm-up: {found['warmup_s']:.0f} s." + f" Peak memory: {', '.join(peaks)}." * bool(peaks))
