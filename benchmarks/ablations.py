"""Runs the studies of ablations.yaml on generated scenes, over three seeds, and gives tables and a plot.

    python benchmarks/ablations.py runs/ablations --jobs 2 --plot docs/ablations.png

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

from contour_rl.data.generate import write_scenes
from contour_rl.policy.checkpoint import load_for_inference, save_policy
from contour_rl.scripts.tables import LABELS

STUDIES = yaml.safe_load(Path(__file__).with_name("ablations.yaml").read_text())
SEEDS = (0, 1, 2)
Found = dict[str, list[dict[str, float]]]
"""By variant, each seed's held-out metrics."""


def result(folder: Path, study: dict[str, Any], variant: str, seed: int) -> dict[str, Any]:
    """The run's summary."""
    command, config, *settings = f"{study['command']} {study['variants'][variant]}".split()
    chosen = dict(setting.split("=") for setting in settings) | {"seed": seed}
    out = folder / f"{command}-{zlib.crc32(repr(sorted(chosen.items())).encode()):08x}"
    summary = out / "summary.json"
    if not summary.exists() or not json.loads(summary.read_text())["after"]:
        chosen |= {
            "out": out,
            "data": folder / "scenes",
            "eval_split": "val",
            "eval_every": 0,
            "cluster.address": "none",
        }
        words = [command, config, *(f"{k}={v}".replace("GROUNDED", f"{folder}/grounded") for k, v in chosen.items())]
        one_core = os.environ | {"OMP_NUM_THREADS": "1"}
        subprocess.run(
            [sys.executable, "-m", "contour_rl.scripts.cli", *words], check=True, stdout=sys.stderr, env=one_core
        )
    return json.loads(summary.read_text())


def prepare(folder: Path) -> None:
    if not (folder / "scenes").exists():
        write_scenes(folder / "scenes")
    if not (folder / "grounded").exists():
        policy = load_for_inference("tiny", "cpu")
        policy.replace_head("contour")
        save_policy(policy, folder / "grounded")


def table(study: dict[str, Any], found: Found) -> str:
    """Means, with the standard deviation over the seeds."""
    lines = [[study["title"], *(LABELS[metric] for metric in study["metrics"])], ["---"] * (1 + len(study["metrics"]))]
    for variant, runs in found.items():
        columns = ([run[metric] for run in runs] for metric in study["metrics"])
        lines.append([variant, *(f"{fmean(values):.1f} ± {stdev(values):.1f}" for values in columns)])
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
    prepare(options.folder)
    results = {}
    for name in options.studies or STUDIES:
        study = STUDIES[name]
        with ThreadPoolExecutor(options.jobs) as pool:
            runs = {
                v: [pool.submit(result, options.folder, study, v, seed) for seed in SEEDS] for v in study["variants"]
            }
        results[name] = {variant: [run.result()["after"] for run in own] for variant, own in runs.items()}
        print(table(study, results[name]))
    if options.plot:
        plot(results, options.plot)


if __name__ == "__main__":
    main()
