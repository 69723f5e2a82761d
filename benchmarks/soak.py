"""Memory, object store and scratch files over a long run.

    python benchmarks/soak.py steps=2000 rollout.engine=vllm

It prints the median of each in every tenth of the steps.
"""

import re
import sys
import tempfile
import threading
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from statistics import median

import psutil

from contour_rl.cluster import loops
from contour_rl.cluster.config import TrainRun
from contour_rl.data.generate import write_scenes
from contour_rl.data.scratch import PREFIX
from contour_rl.scripts.configs import load_config

SMALL_STEPS = ("groups_per_step=2", "rollout.rollouts_per_group=4", "eval_expressions=64", "eval_every=100")


def snapshot() -> dict[str, float]:
    import ray
    from ray._private.internal_api import get_memory_info_reply, get_state_from_address

    driver, found = psutil.Process(), {}
    for process in (driver, *driver.children(recursive=True)):
        memory, words = process.memory_info(), process.cmdline()
        script = next((word for word in words if word.endswith(".py")), process.name())
        name = "driver" if process == driver else re.split(r"[.:]+(?=call|py)", Path(script).name)[0]
        found[f"{name} {process.pid}, private MB"] = (memory.rss - memory.shared) / 1e6
    store = get_memory_info_reply(get_state_from_address(ray.get_runtime_context().gcs_address)).store_stats
    scratch = [path for folder in Path(tempfile.gettempdir()).glob(f"{PREFIX}*") for path in folder.rglob("*")]
    found["object store, MB"] = store.object_store_bytes_used / 1e6
    found["object store, objects"] = store.num_local_objects
    found["scratch files"] = len(scratch)
    found["adapters on disk"] = sum(path.name.startswith("adapter-") for path in scratch)
    return found


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        write_scenes(Path(name, "data"), train=600, val=0)
        config = load_config(TrainRun, "tiny", [f"data={name}/data", f"out={name}/run", *SMALL_STEPS, *sys.argv[1:]])
        series: dict[str, dict[int, list[float]]] = defaultdict(lambda: defaultdict(list))
        ended, log = threading.Event(), Path(name, "run/metrics.jsonl")

        def watch() -> None:
            while not ended.wait(3):
                if log.exists() and 0 < (step := log.read_bytes().count(b"\n")) < config.steps - 20:
                    with suppress(psutil.Error, OSError):
                        for key, value in snapshot().items():
                            series[key][10 * step // config.steps].append(value)

        threading.Thread(target=watch, daemon=True).start()
        loops.train(config)
        ended.set()
        print("== checkpoints:", *sorted(path.name for path in Path(name, "run/checkpoints").iterdir()))
    for key, tenths in series.items():
        print(f"== {key}:", *(f"{median(tenths[tenth]):.0f}" for tenth in sorted(tenths)))


if __name__ == "__main__":
    main()
