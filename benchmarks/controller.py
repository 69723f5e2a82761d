"""A simulation: how busy the real controller keeps workers that only sleep for the paper-size stage times.

    python benchmarks/controller.py --rollout-workers 32 --groups 512

The loop, the sampler, the data set, Ray and its placement are real, and so are the photos that go to the workers. What
the workers would hand each other is left out, since on a cluster it does not pass through the controller.
"""

import argparse
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from contour_rl.cluster import loops, roles
from contour_rl.cluster.config import TrainRun
from contour_rl.data.generate import scene_samples
from contour_rl.data.records import Chunk, Report
from contour_rl.data.sample import Photo
from contour_rl.data.store import write_dataset
from contour_rl.data.tally import Tally
from contour_rl.data.workload import noisy_jpeg
from contour_rl.monitor.rollouts import SCHEMA
from contour_rl.scripts.configs import load_config

# Milliseconds a group on one H100, eager, by expressions a photo. A rollout is the tower, generation, the read-out
# and two evolutions. An update is the reference, and both branches forward and backward.
ROLLOUT_MS = {1: 4.0 + 52 + 11.5 + 2 * 6.8, 4: 1.0 + 52 + 4.9 + 2 * 2.8}
UPDATE_MS = {1: 11.5 + 28.3 + 19.5, 4: 4.9 + 13.1 + 8.5}
REWARD_MS = 8
WARM_STEPS = 4


class Sleeper:
    """Stands in for every kind of worker. A rollout worker notes when it was busy."""

    def __init__(self, per_photo: int, notes: Path) -> None:
        self.per_photo, self.notes = per_photo, notes

    def roll_out(self, chunk: Chunk) -> tuple[int, None]:
        started = time.time()
        time.sleep(seconds := len(chunk.samples) * ROLLOUT_MS[self.per_photo] / 1000)
        with self.notes.open("a") as file:
            print(chunk.step, started, seconds, file=file)
        return len(chunk.samples), None

    def serve(self, groups: int, *_: Any) -> tuple[int, Report]:
        time.sleep(groups * REWARD_MS / 1000)
        return groups, Report(Tally(), [], 0, SCHEMA.empty_table())

    def trial(self, *_: Any) -> list[None]:
        return []

    def update(self, step: int, chunks: list[tuple[int, ...]]) -> Tally:
        time.sleep(sum(chunk[0] for chunk in chunks) * UPDATE_MS[self.per_photo] / 1000)
        (tally := Tally()).add("learner/skipped", 0)
        return tally

    def load(self, *_: Any) -> float:
        return 0.0

    def save(self, folder: Path) -> None:
        folder.mkdir(exist_ok=True)

    weights = check = load
    export = save


def photos(count: int) -> Any:
    """640x480 JPEGs of about 150 kB, with 16 expressions each."""
    encoded = noisy_jpeg(np.random.default_rng(0))
    samples = scene_samples("train", 0, seed=0) * 2
    for number in range(count):
        photo = Photo(str(number), encoded + number.to_bytes(4), 640, 480)
        yield [replace(sample, photo=photo) for sample in samples]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rollout-workers", type=int, default=32)
    parser.add_argument("--groups", type=int, default=512)
    parser.add_argument("--per-photo", type=int, choices=ROLLOUT_MS, default=4)
    parser.add_argument("--steps", type=int, default=24)
    options = parser.parse_args()
    workers, per_photo = options.rollout_workers, options.per_photo
    ranks = workers  # As the default plan has it.
    with tempfile.TemporaryDirectory() as name:
        folder, notes = Path(name), Path(name, "notes")
        write_dataset(folder / "data", photos(2000))
        roles.learner = roles.rollout_worker = roles.reward_worker = lambda *_: Sleeper(per_photo, notes)
        loops.Learners.evaluate = lambda *_: {"samples": 0, "giou": None}
        loops.Run.finish = lambda *_: None
        settings = {"data": folder / "data", "out": folder / "run", "steps": options.steps, "no_target_share": 0}
        settings |= {"groups_per_step": options.groups, "expressions_per_image": per_photo, "learner.workers": ranks}
        settings |= {"rollout.workers": workers, "rollout.max_staleness": 1, "grpo.max_idle_steps": 10**6}
        loops.train(load_config(TrainRun, "tiny", [f"{key}={value}" for key, value in settings.items()]))
        steps, starts, seconds = np.loadtxt(notes).T
    first, last = (starts[steps == step].min() for step in (WARM_STEPS, options.steps))
    busy = seconds[(steps >= WARM_STEPS) & (steps < options.steps)].sum() / (workers * (last - first))
    rate = options.groups * (options.steps - WARM_STEPS) / (last - first)
    print(f"== {workers} rollout workers, {ranks} ranks: {busy:.1%} busy, {rate:.0f} groups a second")


if __name__ == "__main__":
    main()
