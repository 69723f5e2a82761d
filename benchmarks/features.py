"""Every feature, on a stand-in model and on small and large inputs.

python benchmarks/features.py --size paper              # all of them
python benchmarks/features.py --size small reward predict
"""

import argparse
import gc
import json
import multiprocessing
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from importlib.util import find_spec
from itertools import chain, product
from pathlib import Path
from statistics import fmean, median

import numpy as np
import torch

from contour_rl.cluster import loops
from contour_rl.cluster.config import SftRun
from contour_rl.cluster.evaluation import judged
from contour_rl.cluster.hosts import InProcess
from contour_rl.cluster.roles import evaluator
from contour_rl.cluster.run import TimedRun
from contour_rl.data import masks, stopwatch, syntax, workload
from contour_rl.data.records import Prediction
from contour_rl.data.store import Dataset, write_dataset
from contour_rl.evaluation.batches import batches
from contour_rl.evaluation.predictions import to_line
from contour_rl.monitor.rollouts import made_of
from contour_rl.policy import Segmenter
from contour_rl.policy.checkpoint import load_for_inference, save_policy
from contour_rl.reward.config import ScoringConfig
from contour_rl.reward.worker import RewardWorker
from contour_rl.scripts.configs import load_config

COMMAND = [sys.executable, "-m", "contour_rl.scripts.cli"]
PHOTOS = {"tiny": 64, "small": 16, "paper": 256}
"""With 7 expressions each."""
CAP, LARGE_SIDE = "cluster.gpu_memory_gb=24", 1280


def seconds(work: Callable[..., object], *args: object, runs: int = 1) -> float:
    """The median. With several runs, one more warms up."""
    times = []
    for _ in range(runs + (runs > 1)):
        started = time.perf_counter()
        work(*args)
        times.append(time.perf_counter() - started)
    return median(times[-runs:])


def command(*arguments: object, check: bool = True) -> None:
    subprocess.run([*COMMAND, *map(str, arguments)], capture_output=True, check=check)


def dataset(size: str, folder: Path) -> Dataset:
    if not (folder / "data").exists():
        write_dataset(folder / "data", [*workload.photos(64, 7), *workload.photos(PHOTOS[size], 7, split="val")])
    return Dataset(folder / "data")


def reward(size: str, folder: Path) -> None:
    rng = np.random.default_rng(0)
    for objects, side in ((2, 640), (1, 200), (16, 640), (2, 4000)):
        groups = []
        for (sample,) in workload.photos(16 if side < 4000 else 2, 1, objects, side):
            turns = np.linspace(0, 2 * np.pi, 128, endpoint=False)
            unit = (1 + np.stack([np.cos(turns), np.sin(turns)], axis=1)) / 2
            boxes = sample.boxes + rng.normal(0, 0.01, (8, objects, 4))
            calm = [box[:2] + (box[2:] - box[:2]) * unit for box in boxes.reshape(-1, 4)]
            sampled = [ring + rng.normal(0, 0.002, ring.shape) for ring in calm]
            groups.append(made_of(sample, list(boxes), calm, sampled, [False] * 8))
        rate = 8 * len(groups) / seconds(RewardWorker(ScoringConfig(), "vertex").score, groups, runs=3)
        print(f"== reward, {objects} objects, {side} px: {rate:,.0f} rollouts a second")


def training(size: str, folder: Path) -> None:
    cases = [[], ["expressions_per_image=4"]]
    if torch.cuda.is_available():
        cases += [[CAP], [CAP, "--boxes=16", f"--side={LARGE_SIDE}", "steps=2"]]
    for case in cases:
        print("== bench", *case, flush=True)
        subprocess.run([*COMMAND, "bench", "--size", size, *case], check=True)


def neighbour(size: str, folder: Path) -> None:
    """Stage III beside one program that keeps a core busy."""

    def ms_per_group() -> float:
        return json.loads(subprocess.check_output([*COMMAND, "bench", "--size", size, "--json"]))["ms_per_group"]

    if torch.cuda.is_available():
        return
    alone = ms_per_group()
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as busy:
        try:
            beside = ms_per_group()
        finally:
            busy.kill()
    print(
        f"== ms a group: {alone:.0f} alone, {beside:.0f} beside a busy program, or {beside / alone:.2f} times as long"
    )


def sft_rate(size: str, data: Dataset, steps: int, *more: str) -> float:
    with tempfile.TemporaryDirectory() as out:
        settings = {
            "data": data.folder,
            "out": out,
            "model": f"random-{size}-2",
            "steps": steps,
            "sft.vlim_steps": steps,
        }
        settings |= {
            "expressions_per_step": 49,
            "expressions_per_image": 7,
            "cluster.address": "none",
            "eval_split": "val",
        }
        loops.sft(load_config(SftRun, size, [*(f"{k}={v}" for k, v in settings.items()), *more]), kind=TimedRun)
        rows = list(map(json.loads, Path(out, "metrics.jsonl").read_text().splitlines()))
    gc.collect()
    return 49 / fmean(row["time/step_s"] for row in rows[len(rows) // 3 :])


def eval_rate(model: str, data: Dataset, folder: Path) -> float:
    hosts, numbers = InProcess(folder), data.split("val")
    hosts.build(worker := hosts.spawn("worker", 0), evaluator, model)
    list(judged(hosts, [worker], batches(data, numbers[: 7 * len(workload.SIZES)])))
    return len(numbers) / seconds(list, judged(hosts, [worker], batches(data, numbers)))


def supervised(size: str, folder: Path) -> None:
    for head in ("contour", "ssvg") if find_spec(syntax.MODEL) else ("contour",):
        rate = sft_rate(size, dataset(size, folder), 24 if size == "paper" else 3, f"head={head}")
        print(f"== sft, {head} head, 7 expressions a photo, VLIM training: {rate:.1f} expressions a second")


def capped(size: str, folder: Path) -> None:
    if torch.cuda.is_available():
        splits = (workload.photos(20, 7, 16, LARGE_SIDE, split=split) for split in ("train", "val"))
        write_dataset(folder / "large", chain(*splits))
        data = Dataset(folder / "large")
        rates = sft_rate(size, data, 3, CAP), eval_rate(f"random-{size}-16", data, folder)
        print(
            "== in 24 GB, at the most patches and objects: sft {:.1f}, eval {:.1f} expressions a second".format(*rates)
        )


def evaluation(size: str, folder: Path) -> None:
    rate = eval_rate(f"random-{size}-2", dataset(size, folder), folder)
    print(f"== eval, 7 expressions a photo: {rate:.1f} expressions a second")


def predict(size: str, folder: Path) -> None:
    for objects in (2, 1, 16):
        segmenter = Segmenter.from_pretrained(f"random-{size}-{objects}")
        for side, words in product((640, 200, 4000), (8, 2, 60)) if objects == 2 else [(640, 8)]:
            if side == 640 or words == 8:
                ((sample,),) = workload.photos(1, 1, side=side, words=[words])
                (path := folder / "photo.jpg").write_bytes(sample.photo.encoded)
                whole = seconds(segmenter.predict, path, sample.expression, runs=3)
                stopwatch.restart()
                segmenter.predict(path, sample.expression)
                part, case = stopwatch.restart()["contours"], f"{objects} objects, {side} px, {words} words"
                print(f"== Segmenter, {case}: {whole * 1e3:.0f} ms, {part * 1e3:.0f} of them contours")


def checkpoint(size: str, folder: Path) -> None:
    saving = seconds(save_policy, load_for_inference(f"random-{size}-2"), folder / "model")
    print(f"== a model: saved in {saving:.2f} s, loaded in {seconds(load_for_inference, str(folder / 'model')):.2f} s")


def files(size: str, folder: Path) -> None:
    """Whole commands, start included."""
    for objects, side, count in ((1, 200, 500), (2, 640, 250), (16, 640, 50), (2, 4000, 8)):
        (own := folder / f"{objects}-{side}").mkdir()
        with (own / "in.jsonl").open("w") as source, (own / "found.jsonl").open("w") as found:
            for sample in (one for photo in workload.photos(count, 4, objects, side) for one in photo):
                (own / f"{sample.photo.id}.jpg").write_bytes(sample.photo.encoded)
                instances = [{"segmentation": masks.to_json(mask)} for mask in sample.masks]
                line = {"id": sample.id, "image": f"{sample.photo.id}.jpg", "expression": sample.expression}
                print(json.dumps(line | {"instances": instances, "split": "val"}), file=source)
                found.write(to_line(sample, Prediction(sample.boxes, sample.masks, [])))
        importing = seconds(command, "data", "import", own / "in.jsonl", "--out", own / "data")
        scoring = seconds(command, "score", own / "found.jsonl", own / "data", "--json")
        print(
            f"== {4 * count} expressions, {objects} objects, {side} px: import {importing:.1f} s, score {scoring:.1f} s"
        )


def start(size: str, folder: Path) -> None:
    settings = f"data={dataset(size, folder).folder}", "steps=1", "eval_expressions=1", "cluster.address=none"
    command("train", "tiny", f"out={folder / 'run'}", *settings)
    for words in (["--help"], ["train", "tiny", "setps=1"], ["status", folder / "run"]):
        print(f"== contour-rl {words[0]}: {seconds(lambda words=words: command(*words, check=False), runs=5):.2f} s")


FEATURES = {
    run.__name__: run
    for run in (training, neighbour, reward, supervised, evaluation, predict, checkpoint, files, start, capped)
}


def measure(feature: str, size: str) -> None:
    warnings.filterwarnings("ignore", ".*so there may be more")
    with tempfile.TemporaryDirectory() as name:
        FEATURES[feature](size, Path(name))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("features", nargs="*", metavar="|".join(FEATURES))
    parser.add_argument("--size", choices=PHOTOS, default="small")
    options = parser.parse_args()
    failed = []
    for feature in options.features or FEATURES:  # A process each, so that none inherits another's memory or failure.
        process = multiprocessing.get_context("spawn").Process(target=measure, args=(feature, options.size))
        process.start()
        process.join()
        if process.exitcode:
            failed.append(feature)
    sys.exit(f"These failed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
