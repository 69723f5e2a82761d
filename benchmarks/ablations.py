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

from contour_rl.data.generate import write_scenes

STUDIES = yaml.safe_load(Path(__file__).with_name("ablations.yaml").read_text())
SEEDS = (0, 1, 2)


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
        words = [command, config, *(f"{key}={value}" for key, value in chosen.items())]
        one_core = os.environ | {"OMP_NUM_THREADS": "1"}
        subprocess.run(
            [sys.executable, "-m", "contour_rl.scripts.cli", *words], check=True, stdout=sys.stderr, env=one_core
        )
    return json.loads(summary.read_text())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("studies", nargs="*", metavar="|".join(STUDIES))
    parser.add_argument("--jobs", type=int, default=1)
    options = parser.parse_args()
    if not (options.folder / "scenes").exists():
        write_scenes(options.folder / "scenes")
    for name in options.studies or STUDIES:
        study = STUDIES[name]
        with ThreadPoolExecutor(options.jobs) as pool:
            runs = {(v, s): pool.submit(result, options.folder, study, v, s) for s in SEEDS for v in study["variants"]}
        for variant in study["variants"]:
            values = [runs[variant, seed].result()["after"][study["metric"]] for seed in SEEDS]
            print(f"| {variant} | {fmean(values):.1f} ± {stdev(values):.1f} |")


if __name__ == "__main__":
    main()
