"""What a person sees. Progress goes to stderr and results to stdout. Nothing that a user wrote is read as markup."""

import time
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from statistics import fmean
from typing import TypeVar

from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn
from rich.progress import track as rich_track
from rich.table import Table

T = TypeVar("T")

HEADLINES = {
    "reward/mean": "reward {:.3f}",
    "loss/cross_entropy": "cross-entropy {:.3f}",
    "loss/region": "region loss {:.3f}",
    "throughput/rollouts_per_s": "{:.0f} rollouts/s",
    "throughput/expressions_per_s": "{:.0f} expressions/s",
}
LINE_SECONDS = 15
RECENT_STEPS = 20

_errors = Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)
_results = Console(markup=False, emoji=False, highlight=False)


def say(message: str) -> None:
    _errors.print("".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in message))


def track(items: Iterable[T], description: str, total: int | None = None) -> Iterable[T]:
    return rich_track(items, description, total, console=_errors, transient=True, disable=not _errors.is_terminal)


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    table = Table(box=box.SIMPLE_HEAD)
    for index, title in enumerate(header):
        table.add_column(title, justify="right" if index else "left")
    for row in rows:
        table.add_row(*row)
    _results.print(table)


class StepDisplay:
    """A live bar on a terminal, and a plain line now and then elsewhere. Figures are means over recent steps."""

    def __init__(self, done: int, total: int) -> None:
        columns = (MofNCompleteColumn(), BarColumn(20), TimeRemainingColumn(), TextColumn("{task.description}"))
        self._bar = Progress(*columns, console=_errors, disable=not _errors.is_terminal, refresh_per_second=2)
        self._task = self._bar.add_task("", completed=done, total=total)
        self._total = total
        self._recent: dict[str, list[float]] = defaultdict(list)
        self._last_line = -float("inf")
        self._bar.start()

    def show(self, step: int, figures: Mapping[str, float]) -> None:
        for name in HEADLINES.keys() & figures.keys():
            self._recent[name] = [*self._recent[name][1 - RECENT_STEPS :], figures[name]]
        text = ", ".join(form.format(fmean(self._recent[name])) for name, form in HEADLINES.items() if name in figures)
        self._bar.update(self._task, completed=step, description=text)
        if "held_out/giou" in figures:
            say(f"step {step}/{self._total}: held-out gIoU {figures['held_out/giou']:.1f}, {text}")
        elif self._bar.disable and time.monotonic() - self._last_line >= LINE_SECONDS:
            self._last_line = time.monotonic()
            say(f"step {step}/{self._total}: {text}")

    def close(self) -> None:
        if not self._bar.disable:
            self._bar.stop()
