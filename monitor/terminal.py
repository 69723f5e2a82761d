"""What a person sees. Progress goes to stderr and results to stdout. Nothing that a user wrote is read as markup."""

import time
from collections.abc import Iterable, Iterator, Sequence
from typing import TypeVar

from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn
from rich.table import Table

T = TypeVar("T")

LINE_SECONDS = 15

ERRORS = Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)
RESULTS = Console(markup=False, emoji=False, highlight=False)


def say(message: str) -> None:
    ERRORS.print(_printable(message))


def print_line(result: str) -> None:
    RESULTS.print(_printable(result), soft_wrap=True)


def track(items: Iterable[T], description: str, total: int | None = None) -> Iterator[T]:
    """A live bar on a terminal, and a plain line now and then elsewhere."""
    if ERRORS.is_terminal:
        columns = (TextColumn(description), BarColumn(20), MofNCompleteColumn(), TimeRemainingColumn())
        with Progress(*columns, console=ERRORS, transient=True, refresh_per_second=2, redirect_stdout=False) as bar:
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
    RESULTS.print(table)


def _printable(text: str) -> str:
    return "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in text)
