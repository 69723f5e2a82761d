"""Count a GPU's work at the paper's full size, with no GPU, and model the time that an H100 would take for it.

python benchmarks/gpu_model.py                    # a table by stage for every case
python benchmarks/gpu_model.py step_1 --sites     # with the lines that wait, and the commonest kernels
python benchmarks/gpu_model.py --json

The product's own code runs on the tests' simulated device. Kernels, launches, host syncs, FLOPs, bytes and live memory
are counted. Times come from the rules in modelling/timeline.py and modelling/roofline.py, with no credit for fusion.
"""

import argparse
import json
import multiprocessing
import os
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any, TypeVar

from modelling.cases import CASES
from modelling.measure import Measurement, measure, prepare_process
from modelling.replay_test import why_replay_fails
from modelling.timeline import Stage

GIB = 2**30
LISTED = 8
TIME_KEYS = {"step_1": "ms_per_group_1", "step_4": "ms_per_group_4", "segmenter": "segmenter_ms"}
T = TypeVar("T")


def in_subprocess(function: Callable[..., T], *args: Any) -> T:
    """A fork saves the imports. What the product prints goes to stderr, so that stdout holds only the results."""
    sys.stdout.flush()
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork"), initializer=os.dup2, initargs=(2, 1)) as pool:
        return pool.submit(function, *args).result()


def print_table(name: str, found: Measurement) -> None:
    case = CASES[name]
    print(f"\n{name}: {case.title}, on a card of {case.card_gib} GiB")
    print(f"Counts are for {case.groups} expression(s) after a warm-up. Times are modelled, in ms an expression.")
    titles = ("kernels", "launches", "reads", "uploads", "TFLOP", "GB moved", "GPU ms", "wall ms", "peak GiB")
    print(f"{'stage':12}" + "".join(f"{title:>10}" for title in titles))
    for label, stage in (*found.stages.items(), ("all", found.total)):
        counts = (stage.kernels, stage.launches, stage.reads, stage.uploads)
        amounts = (
            stage.flops / 1e12,
            stage.moved_bytes / 1e9,
            1000 * stage.gpu_seconds / case.groups,
            1000 * stage.wall_seconds / case.groups,
            stage.peak_bytes / GIB,
        )
        print(f"{label:12}" + "".join(f"{n:10,}" for n in counts) + "".join(f"{x:10.1f}" for x in amounts))
    print(f"Graphs: {found.graph_replays} replays, and {found.graph_captures} captures after the warm-up.")


def print_sites(label: str, stage: Stage, groups: int) -> None:
    print(f"\n  {label}")
    for site, count in stage.wait_sites.most_common():
        print(f"    {count:6,} x {site}")
    if stage.kernels:
        commonest = stage.kernel_counts.most_common(LISTED)
        longest = stage.kernel_seconds.most_common(LISTED)
        print("    kernels:", ", ".join(f"{name} {count:,}" for name, count in commonest))
        print("    GPU ms: ", ", ".join(f"{name} {1000 * seconds / groups:.2f}" for name, seconds in longest))


def summary(results: dict[str, Measurement]) -> dict[str, float]:
    figures: dict[str, float] = {}
    for name, found in results.items():
        total = found.total
        figures[TIME_KEYS.get(name, f"{name}_ms_per_group")] = round(1000 * total.wall_seconds / CASES[name].groups, 2)
        figures[f"{name}_kernels"] = total.kernels
        figures[f"{name}_launches"] = total.launches
        figures[f"{name}_syncs"] = total.reads + total.uploads
        figures[f"{name}_graph_replays"] = found.graph_replays
        figures[f"{name}_peak_gib"] = round(total.peak_bytes / GIB, 2)
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"any of {', '.join(CASES)} (default: all)")
    output = parser.add_mutually_exclusive_group()
    output.add_argument("--sites", action="store_true", help="list each stage's waits and commonest kernels")
    output.add_argument("--json", action="store_true", help="print one JSON object, and no tables")
    given = parser.parse_args()
    for name in given.cases:
        if name not in CASES:
            parser.error(f"{name} is not one of {', '.join(CASES)}")

    prepare_process()
    failure = in_subprocess(why_replay_fails)
    if failure:
        print(f"The replay test failed: {failure}. Every kernel is charged its own launch.", file=sys.stderr)
    results = {}
    for name in given.cases or CASES:
        results[name] = in_subprocess(measure, name, failure is None)
        if not given.json:
            print_table(name, results[name])
        if given.sites:
            for label, stage in results[name].stages.items():
                print_sites(label, stage, CASES[name].groups)
    if given.json:
        print(json.dumps({"replay_test_passed": failure is None, **summary(results)}))


if __name__ == "__main__":
    main()
