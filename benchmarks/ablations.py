"""Runs the studies of ablations.yaml on generated scenes, over three seeds, and gives tables and a plot.

    python benchmarks/ablations.py runs/ablations --jobs 2 --plot ablations.png

Each run takes one core. If this is stopped, the same command carries on. Variants that are the same run share it.
"""

import argparse
import json
import os
import subprocess
import sys
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

import yaml
from matplotlib import pyplot

from contour_rl.cluster.config import SftRun, TrainRun
from contour_rl.data.generate import write_scenes
from contour_rl.data.syntax import require_parser
from contour_rl.policy.checkpoint import load_for_inference, save_policy
from contour_rl.policy.manifest import settle
from contour_rl.scripts.configs import load_config
from contour_rl.scripts.tables import LABELS

STUDIES = yaml.safe_load(Path(__file__).with_name("ablations.yaml").read_text())
SEEDS = (0, 1, 2)
Found = dict[str, list[dict[str, float]]]
"""By variant, each seed's held-out metrics."""


def run_folder(folder: Path, words: list[str]) -> Path:
    """Named after all settings, the preset's too, so that no run of other settings is ever reused."""
    command, preset, *settings = words
    if command == "train":
        config = load_config(TrainRun, preset, settings)
    else:
        config = load_config(SftRun, preset, settings)
        config = config.model_copy(update={"architecture": settle(config.model, config.architecture)})
    return folder / f"{command}-{zlib.crc32(config.model_dump_json(exclude={'out'}).encode()):08x}"


def result(folder: Path, study: dict[str, Any], variant: str, seed: int) -> dict[str, float]:
    """The run's held-out metrics, and the seconds that its steps took."""
    own = study["variants"][variant]
    words = (own if own.startswith("sft ") else f"{study['command']} {own}").split()
    words = [word.replace("GROUNDED", f"{folder}/grounded") for word in words]
    words += [f"seed={seed}", f"data={scenes(folder, study)}", "eval_split=val", "eval_every=0", "cluster.address=none"]
    summary = (out := run_folder(folder, words)) / "summary.json"
    if not summary.exists() or not json.loads(summary.read_text())["after"]:
        command = [sys.executable, "-m", "contour_rl.scripts.cli", *words, f"out={out}"]
        subprocess.run(command, check=True, stdout=sys.stderr, env=os.environ | {"OMP_NUM_THREADS": "1"})
    rows = map(json.loads, (out / "metrics.jsonl").read_text().splitlines())
    seconds = sum(row["time/step_s"] - row.get("time/eval_s", 0) for row in rows)
    return json.loads(summary.read_text())["after"] | {"seconds": seconds}


def scenes(folder: Path, study: dict[str, Any]) -> Path:
    return folder / f"scenes-{study['scenes']}"


def prepare(folder: Path, study: dict[str, Any]) -> None:
    if not scenes(folder, study).exists():
        write_scenes(scenes(folder, study), seed=study["scenes"])
    if not (folder / "grounded").exists():
        policy = load_for_inference("tiny", "cpu")
        policy.replace_head("contour")
        save_policy(policy, folder / "grounded")


def table(study: dict[str, Any], found: Found) -> str:
    """Means, with the standard deviation over the seeds."""
    header = [study["title"], *(LABELS[metric] for metric in study["metrics"]), "seconds"]
    lines = [header, ["---"] * len(header)]
    for variant, runs in found.items():
        columns = ([run[metric] for run in runs] for metric in study["metrics"])
        cells = [f"{fmean(values):.2f} ± {stdev(values):.2f}" for values in columns]
        lines.append([variant, *cells, f"{fmean(run['seconds'] for run in runs):.0f}"])
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def plot(results: dict[str, Found], path: Path) -> None:
    """A dot for each seed, and a bar at their mean."""
    heights = [len(found) + 1 for found in results.values()]
    figure, panels = pyplot.subplots(
        len(results), figsize=(7, 0.45 * sum(heights)), height_ratios=heights, layout="constrained", squeeze=False
    )
    for axes, (name, found) in zip(panels[:, 0], results.items(), strict=True):
        metric = STUDIES[name]["metrics"][0]
        for row, runs in enumerate(found.values()):
            values = [run[metric] for run in runs]
            axes.plot(values, [row] * len(values), "o", color="C0", alpha=0.6)
            axes.plot(fmean(values), row, "k|", markersize=16)
        axes.set_yticks(range(len(found)), list(found))
        axes.set(title=STUDIES[name]["title"], xlabel=LABELS[metric], ylim=(len(found) - 0.5, -0.5))
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("studies", nargs="*", metavar="|".join(STUDIES))
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--plot", type=Path)
    options = parser.parse_args()
    if "ssvg" in (options.studies or STUDIES):
        require_parser()
    results = {}
    for name in options.studies or STUDIES:
        prepare(options.folder, study := STUDIES[name])
        with ThreadPoolExecutor(options.jobs) as pool:
            runs = {
                v: [pool.submit(result, options.folder, study, v, seed) for seed in SEEDS] for v in study["variants"]
            }
        results[name] = {variant: [run.result() for run in own] for variant, own in runs.items()}
        print(table(study, results[name]))
    if options.plot:
        plot(results, options.plot)


if __name__ == "__main__":
    main()
