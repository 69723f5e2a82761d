"""What a person sees. Progress goes to stderr and results to stdout. Nothing that a user wrote is read as markup."""

import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from statistics import fmean
from typing import TypeVar

from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn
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
    _errors.print(_printable(message))


def print_line(result: str) -> None:
    _results.print(_printable(result), soft_wrap=True)


def track(items: Iterable[T], description: str, total: int | None = None) -> Iterator[T]:
    """A live bar on a terminal, and a plain line now and then elsewhere."""
    if _errors.is_terminal:
        columns = (TextColumn(description), BarColumn(20), MofNCompleteColumn(), TimeRemainingColumn())
        with Progress(*columns, console=_errors, transient=True, refresh_per_second=2, redirect_stdout=False) as bar:
            yield from bar.track(items, total)
        return
    due = time.monotonic() + LINE_SECONDS
    for done, item in enumerate(items):
        if time.monotonic() >= due:
            due = time.monotonic() + LINE_SECONDS
            say(f"{description}: {done:,}" + (f" of {total:,}" if total else ""))
        yield item


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    table = Table(box=box.SIMPLE_HEAD, padding=(0, 0, 0, 1))
    for index, title in enumerate(header):
        table.add_column(_printable(title), justify="right" if index else "left", overflow="fold")
    for row in rows:
        table.add_row(*map(_printable, row))
    _results.print(table)


def _printable(text: str) -> str:
    return "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in text)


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
