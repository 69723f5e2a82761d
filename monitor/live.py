"""A run's status on a terminal, or as plain lines elsewhere."""

import math
import time
from collections import deque
from collections.abc import Mapping
from datetime import timedelta
from typing import Any

from rich.console import Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from contour_rl.monitor.status import Figures, Status, summarise
from contour_rl.monitor.terminal import ERRORS, LINE_SECONDS, say

QUALITY = {
    "reward/mean": "reward {:.3f}",
    "loss/cross_entropy": "cross-entropy {:.3f}",
    "loss/region": "region loss {:.3f}",
    "loss/dice": "dice loss {:.3f}",
    "held_out/giou": "held-out gIoU {:.1f}",
}
RATES = {"rollouts": "rollouts", "groups": "groups", "answer_tokens": "answer tokens", "expressions": "expressions"}
HEALTH = {
    "queue/rollout": "Chunks waiting: {:.1f} for rollouts,",
    "queue/reward": "{:.1f} for rewards.",
    "rollout/staleness": "Staleness: {:.1f} versions.",
}
LIVE_WORKERS = 3
"""Of each kind: the busiest. `status` lists them all."""
REFRESH_SECONDS = 1
REMEMBERED_STEPS = 500


def render(status: Status, most_workers: int | None = None) -> Group:
    figures, top = status.figures, Table.grid(padding=(0, 2))
    bar = ProgressBar(status.steps, status.step, 30) if ERRORS.is_terminal else ""
    top.add_row(Text(f"step {status.step:,} of {status.steps:,}", "bold"), bar, time_left(status))
    stages = _table("stage", "s a step")
    for stage, seconds in status.stages.items():
        stages.add_row(stage, f"{seconds:.3f}")
    columns = {f"{kind}_per_s": f"{kind.rpartition('_')[2]}/s" for kind in RATES} | {"gpu_gib": "GPU GiB"}
    columns = {key: title for key, title in columns.items() if any(key in own for own in status.workers.values())}
    workers = _table("worker", "busy", *columns.values())
    for name, own in status.workers.items():
        peers = [other["busy"] for peer, other in status.workers.items() if peer.split()[0] == name.split()[0]]
        if most_workers is None or sum(busy > own["busy"] for busy in peers) < most_workers:
            workers.add_row(name, f"{own['busy']:.0%}", *(_amount(own[key]) if key in own else "" for key in columns))
    (both := Table.grid(padding=(0, 4))).add_row(stages, workers)
    health = " ".join(form.format(figures[name]) for name, form in HEALTH.items() if name in figures)
    return Group(
        top, _quality(figures), _rates(figures), "", both, health and f"\n{health}", Text(status.bottleneck, "bold")
    )


class StepDisplay:
    def __init__(self, config: Mapping[str, Any], room: Mapping[str, str]) -> None:
        self._config, self._room = config, room
        self._rows: deque[Figures] = deque(maxlen=REMEMBERED_STEPS)
        self._live = Live(console=ERRORS, auto_refresh=False)
        self._shown, self._bottleneck = -math.inf, ""
        if ERRORS.is_terminal:
            self._live.start()

    def show(self, row: Figures) -> Status | None:
        """Gives the status, if it was time to show it."""
        self._rows.append(row)
        pause = REFRESH_SECONDS if ERRORS.is_terminal else LINE_SECONDS
        if "held_out/giou" not in row and time.monotonic() - self._shown < pause:
            return None
        self._shown, status = time.monotonic(), summarise(list(self._rows), self._config, self._room)
        if ERRORS.is_terminal:
            self._live.update(render(status, LIVE_WORKERS), refresh=True)
        if not ERRORS.is_terminal or "held_out/giou" in row:
            rates = "" if ERRORS.is_terminal else f"; {_rates(status.figures)}; {time_left(status)}"
            say(f"step {status.step}/{status.steps}: {_quality(status.figures)}{rates}")
        if not ERRORS.is_terminal and (subject := status.bottleneck.partition(",")[0]) != self._bottleneck:
            self._bottleneck = subject
            say(status.bottleneck)
        return status

    def close(self) -> None:
        self._live.stop()


def _quality(figures: Figures) -> str:
    return ", ".join(form.format(figures[name]) for name, form in QUALITY.items() if name in figures)


def _rates(figures: Figures) -> str:
    rates = ((figures.get(f"throughput/{kind}_per_s"), words) for kind, words in RATES.items())
    return ", ".join(f"{_amount(rate)} {words}/s" for rate, words in rates if rate is not None)


def time_left(status: Status) -> str:
    return f"{timedelta(seconds=round(status.seconds_left))} left"


def _amount(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.1f}"


def _table(first: str, *others: str) -> Table:
    table = Table(first, box=None, padding=(0, 0, 0, 2), pad_edge=False, header_style="dim")
    for title in others:
        table.add_column(title, justify="right")
    return table
