"""The command status. It reads only the run folder, and imports little."""

import json
from dataclasses import asdict

from contour_rl.cluster.folder import METRICS, SUMMARY, saved_config, saved_room
from contour_rl.cluster.locks import is_held
from contour_rl.data.folders import read_json
from contour_rl.data.s3 import Place
from contour_rl.monitor.live import REMEMBERED_STEPS, render
from contour_rl.monitor.status import summarise
from contour_rl.monitor.terminal import RESULTS, print_line


def status(run: Place, as_json: bool) -> None:
    config = saved_config(run)
    summary = read_json(run / SUMMARY) if (run / SUMMARY).is_file() else {}
    state = "running" if is_held(run) else "finished" if summary.get("after") else "stopped"
    lines = (run / METRICS).read_bytes().split(b"\n")[:-1] if (run / METRICS).is_file() else []
    rows = list(map(json.loads, lines[-REMEMBERED_STEPS:]))
    found = summarise(rows, config, saved_room(run)) if rows else None
    if as_json:
        print(json.dumps({"state": state, **(asdict(found) if found else {"step": 0}), "summary": summary}))
        return
    print_line(f"{run} is {state}" + ("." if found else ", and has taken no step."))
    if found:
        RESULTS.print(render(found))
    for key, what in (("failed_groups", "Groups dropped as the reward failed"), ("skipped_steps", "Steps skipped")):
        if summary.get(key):
            print_line(f"{what}: {summary[key]:,}")
