"""A simulation: how busy the real controller keeps workers that only sleep for the paper-size stage times.

    python benchmarks/controller.py --rollout-workers 32 --groups 512
    python benchmarks/controller.py --rollout-workers 4 --groups 16 --per-photo 1 --steps 60 --sync

The loop, the sampler, the data set, Ray and its placement are real. So are the photos that go to the workers, and
buffers of the weights' size that go from the ranks to each rollout worker. Copies to and from a GPU are sleeps.
The groups that workers would hand each other are left out, since on a cluster they do not pass through the controller.
"""

import argparse
import multiprocessing
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from contour_rl.cluster import loops, roles
from contour_rl.cluster.config import TrainRun
from contour_rl.data.generate import scene_samples
from contour_rl.data.records import Chunk, Report
from contour_rl.data.sample import Photo, Sample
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
WEIGHT_BYTES = 205_238_052
"""Of the flat buffers at the paper's size, in bf16."""
DOWNLOAD_BYTES_PER_SECOND, UPLOAD_BYTES_PER_SECOND = 25e9, 10e9
"""Assumed, over PCIe. The download is into pinned memory, and the upload is from Ray's pageable memory."""
PAGE = 4096
WARM_STEPS = 4


@dataclass(frozen=True)
class Case:
    workers: int
    """Rollout workers. There are as many ranks, as in the default plan."""
    groups: int
    per_photo: int
    steps: int
    rollout_ms: float
    update_ms: float
    weight_bytes: int


class Sleeper:
    """Stands in for every kind of worker. A rollout worker notes when it was busy."""

    def __init__(self, case: Case, notes: Path) -> None:
        self.case, self.notes = case, notes
        self.buffer: np.ndarray | None = None

    def roll_out(self, chunk: Chunk) -> tuple[int, None]:
        started = time.time()
        time.sleep(seconds := len(chunk.samples) * self.case.rollout_ms / 1000)
        with self.notes.open("a") as file:
            print(chunk.step, started, seconds, file=file)
        return len(chunk.samples), None

    def serve(self, groups: int, *_: Any) -> tuple[int, Report]:
        time.sleep(groups * REWARD_MS / 1000)
        return groups, Report(Tally(), [], 0, SCHEMA.empty_table())

    def trial(self, *_: Any) -> list[None]:
        return []

    def update(self, step: int, chunks: list[tuple[int, ...]]) -> Tally:
        time.sleep(sum(chunk[0] for chunk in chunks) * self.case.update_ms / 1000)
        (tally := Tally()).add("learner/skipped", 0)
        return tally

    def weights(self, shard: int, shards: int) -> np.ndarray:
        if self.buffer is None:
            self.buffer = np.array_split(np.ones(self.case.weight_bytes, np.uint8), shards)[shard].copy()
        time.sleep(self.buffer.nbytes / DOWNLOAD_BYTES_PER_SECOND)
        return self.buffer

    def load(self, version: int, *shards: np.ndarray) -> None:
        assert sum(shard.nbytes for shard in shards) == self.case.weight_bytes
        assert all(shard[::PAGE].all() for shard in shards)  # Every page is mapped, as for a real upload.
        time.sleep(self.case.weight_bytes / UPLOAD_BYTES_PER_SECOND)

    def check(self, *_: Any) -> float:
        return 0.0

    def save(self, folder: Path) -> None:
        folder.mkdir(exist_ok=True)

    export = save


def photos(count: int) -> Iterator[list[Sample]]:
    """640x480 JPEGs of about 150 kB, with 16 expressions each."""
    encoded = noisy_jpeg(np.random.default_rng(0))
    samples = scene_samples("train", 0, seed=0) * 2
    for number in range(count):
        photo = Photo(str(number), encoded + number.to_bytes(4), 640, 480)
        yield [replace(sample, photo=photo) for sample in samples]


def simulate(case: Case) -> tuple[float, float]:
    """The seconds of a step, and the share of them in which a rollout worker rolls out."""
    with tempfile.TemporaryDirectory() as name:
        folder, notes = Path(name), Path(name, "notes")
        write_dataset(folder / "data", photos(2000))
        roles.learner = roles.rollout_worker = roles.reward_worker = lambda *_: Sleeper(case, notes)
        loops.Learners.evaluate = lambda *_: {"samples": 0, "giou": None}
        loops.Run.finish = lambda *_: None
        settings = {"data": folder / "data", "out": folder / "run", "steps": case.steps, "no_target_share": 0}
        settings |= {"groups_per_step": case.groups, "expressions_per_image": case.per_photo}
        settings |= {"learner.workers": case.workers, "rollout.workers": case.workers}
        settings |= {"rollout.max_staleness": 1, "grpo.max_idle_steps": 10**6}
        loops.train(load_config(TrainRun, "tiny", [f"{key}={value}" for key, value in settings.items()]))
        steps, starts, seconds = np.loadtxt(notes).T
    first, last = (starts[steps == step].min() for step in (WARM_STEPS, case.steps))
    busy = seconds[(steps >= WARM_STEPS) & (steps < case.steps)].sum() / (case.workers * (last - first))
    return (last - first) / (case.steps - WARM_STEPS), busy


def report(case: Case) -> float:
    """Simulate in a process of its own, and give the seconds of a step."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        seconds, busy = pool.submit(simulate, case).result()
    print(
        f"== {case.workers} rollout workers and ranks, {case.weight_bytes / 1e6:.0f} MB of weights: {busy:.1%} busy, "
        f"{1000 * seconds:.0f} ms a step, {case.groups / seconds:.0f} groups a second",
        flush=True,
    )
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rollout-workers", type=int, default=32)
    parser.add_argument("--groups", type=int, default=512)
    parser.add_argument("--per-photo", type=int, choices=ROLLOUT_MS, default=4)
    parser.add_argument("--steps", type=int, default=24)
    parser.add_argument("--rollout-ms", type=float, help="a group's time, in the place of the estimate")
    parser.add_argument("--update-ms", type=float, help="a group's time, in the place of the estimate")
    parser.add_argument("--sync", action="store_true", help="run again with no weights, to find what they cost")
    options = parser.parse_args()
    case = Case(
        workers=options.rollout_workers,
        groups=options.groups,
        per_photo=options.per_photo,
        steps=options.steps,
        rollout_ms=options.rollout_ms or ROLLOUT_MS[options.per_photo],
        update_ms=options.update_ms or UPDATE_MS[options.per_photo],
        weight_bytes=WEIGHT_BYTES,
    )
    seconds = report(case)
    if options.sync:
        print(f"== weight sync takes {1 - report(replace(case, weight_bytes=0)) / seconds:.1%} of a step")


if __name__ == "__main__":
    main()
