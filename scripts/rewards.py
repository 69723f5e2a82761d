"""The commands reward try and reward set."""

import json
import time
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np

from contour_rl.cluster.config import TrainRun
from contour_rl.cluster.folder import FORMAT, ROLLOUTS, SCENES, saved_config
from contour_rl.cluster.locks import is_held
from contour_rl.cluster.rewards import Requests
from contour_rl.data.errors import UserError
from contour_rl.data.s3 import Place
from contour_rl.monitor.terminal import print_line, print_table, say
from contour_rl.policy.manifest import require_verifier
from contour_rl.reward.config import keep_torch_from_pot
from contour_rl.reward.spec import Reward
from contour_rl.scripts.outputs import new_folder, shown

BARS = " ▁▂▃▄▅▆▇█"


def set_(run: Place, spec: str) -> None:
    _config_of(run)
    requests = Requests(run)
    name = requests.post(_captured(spec))
    if is_held(run):
        say("Waiting for the run to end its step and try the reward. Ctrl-C leaves the request standing.")
    while True:
        running = is_held(run)  # Asked first, since a run may answer and then end.
        if answer := requests.collect(name):
            break
        if not running:
            print_line(f"{run} is not running. It will try this reward when it is resumed.")
            return
        time.sleep(0.3)
    accepted, text = answer
    if not accepted:
        raise UserError(text)
    print_line(text)


def try_(run: Place, spec: str, groups: int, verifier: str | None, out: Path | None, as_json: bool) -> None:
    config, reward = _config_of(run), _captured(spec)
    if verifier:
        require_verifier(verifier)
    scoring = config.scoring.model_copy(update={"verifier": verifier or config.scoring.verifier})
    keep_torch_from_pot()
    from contour_rl.cluster.rehearsal import Rehearsal
    from contour_rl.data.store import Dataset
    from contour_rl.monitor.rollouts import read_newest
    from contour_rl.reward.worker import RewardWorker

    if not (logged := read_newest(run / ROLLOUTS, groups)):
        raise UserError(f"{run} has logged no rollouts yet")
    dataset = Dataset(config.data or run / SCENES)
    if config.data and dataset.digest != FORMAT.read(run)["sources"]["data"]:
        raise UserError(f"{config.data} no longer holds the data of {run}")
    with closing(RewardWorker(scoring, config.grpo.estimator)) as worker:
        rehearsal = Rehearsal(worker, reward, logged, dataset)
        found = rehearsal.figures()
    if rehearsal.failures:
        say(f"{len(rehearsal.failures)} of {len(logged)} groups would be dropped. First, {rehearsal.failures[0].text}")
    if as_json:
        print(json.dumps(found))
    else:
        _print(found, rehearsal.old, rehearsal.new)
    if (out or not as_json) and (sheet := rehearsal.disagreements()):
        (out := out or new_folder("reward")).mkdir(parents=True, exist_ok=True)
        sheet.save(out / "disagreements.png")
        say(f"The largest disagreements: {shown(out / 'disagreements.png')}")


def _config_of(run: Place) -> TrainRun:
    if "stage" in (fields := saved_config(run)):
        raise UserError(f"{run} is a supervised stage, which has no reward")
    return TrainRun.model_validate(fields)


def _captured(spec: str) -> Reward:
    try:
        return Reward.parse(spec).captured()
    except ValueError as error:
        raise UserError(str(error)) from None


def _print(found: dict[str, Any], old: list[np.ndarray], new: list[np.ndarray]) -> None:
    def both(key: str, form: str = "{:.3g}") -> list[str]:
        return [form.format(found[side][key]) if key in found[side] else "" for side in ("logged", "new")]

    rows = [[key, *both(key)] for key in found["new"] if not key.endswith("signal")]
    rows.append(["lowest to highest", *(_histogram(np.concatenate(side)) for side in (old, new))])
    rows += [[f"groups with a {key}", *both(key, "{:.0%}")] for key in ("grounding signal", "contour signal")]
    print_table([f"{found['groups']} groups, steps {found['steps'][0]} to {found['steps'][1]}", "logged", "new"], rows)
    if (agreement := found["rank_agreement"]) is None:
        print_line("No group has rollouts that both rewards tell apart.")
    else:
        print_line(f"Within groups, the two rank rollouts with an agreement of {agreement:+.2f} (Kendall's tau).")
    mean = found["new"]["mean"]
    rows = [
        [
            policy,
            "fails" if earned is None else f"{earned:.3g}",
            "beats the rollouts" if earned is not None and earned > mean else "",
        ]
        for policy, earned in found["degenerate"].items()
    ]
    print_table(["A policy that gives", "would earn", ""], rows)


def _histogram(values: np.ndarray) -> str:
    counts = np.histogram(values, 16)[0]
    return "".join(BARS[level] for level in np.ceil(8 * counts / counts.max()).astype(int))
